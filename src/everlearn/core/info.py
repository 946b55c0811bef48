"""What `info` tells of a model. It needs no backbone."""

from collections.abc import Iterable, Sequence

from everlearn.model.history import id_of
from everlearn.model.model import Model
from everlearn.model.records import task_records, undone_records
from everlearn.model.trial import head_names
from everlearn.results import Confusion, ModelInfo, Suspect
from everlearn.stats.assessment import LOOKALIKE_SHARE, Estimate, estimates, odd_parts
from everlearn.stats.evidence import Evidence
from everlearn.stats.fitting import head_in, with_fitted_heads


def info_of(model: Model) -> ModelInfo:
    card = model.card
    classes = card.classes
    found: list[Estimate] = []
    suspects = []
    if card.has_statistics and classes:
        model = with_fitted_heads(model)
        name = head_names(model)[0]
        head = head_in(model, name)
        evidence = Evidence(model, name, head.count)
        found = list(estimates(head, evidence, range(len(classes))))
        for label, part, _, like, _ in odd_parts(head, evidence):
            like_name = None if like is None else classes[like]
            suspects.append(Suspect(id_of(part.cells[0][0]), classes[label], like_name))
    accuracies = {classes[each.label]: round(each.accuracy, 4) for each in found}
    return ModelInfo(
        version=card.version,
        method=card.method,
        backbone=card.backbone.name,
        backbone_sha256=card.backbone.sha256,
        size=card.preprocessing.size,
        range=card.preprocessing.range,
        region=card.preprocessing.region,
        precision=card.precision,
        settings=dict(card.settings),
        classes=classes,
        images=dict(card.images),
        tasks=card.tasks,
        history=task_records(model),
        undo=model.last_change,
        undone=undone_records(model),
        class_accuracy=dict.fromkeys(classes) | accuracies,
        lookalikes=lookalikes_among(found, classes),
        suspects=suspects,
        calibrated=card.calibration.rate if card.calibration else None,
    )


def lookalikes_among(found: Iterable[Estimate], classes: Sequence[str]) -> list[Confusion]:
    """Worst first. No real image was tried, so `images` is 0."""
    often = sorted((at for at in found if at.share >= LOOKALIKE_SHARE), key=lambda at: -at.share)
    return [Confusion(classes[at.label], classes[at.rival], 0, round(at.share, 4)) for at in often]
