"""Prompts on trial, as a model stores them. `methods/trial.py` trains and judges them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from everlearn.model.arrays import FITTED, HEAD, Arrays, digest_of, without
from everlearn.model.model import Model
from everlearn.model.parts import Part

TRIAL = "trial."
TRIAL_HEAD = "trial.head"
"""The statistics head on the features under the prompts."""
PREFIXES = "trial.prefixes"
LEAD = "trial.lead"
"""The log-loss that the prompts have saved, summed over the tasks that stand."""


def head_names(model: Model) -> list[str]:
    """Those of its statistics heads. The one that answers comes first."""
    if PREFIXES not in model.arrays:
        return [HEAD] if model.card.has_statistics else []
    return [TRIAL_HEAD, HEAD] if model.arrays[LEAD] > 0 else [HEAD, TRIAL_HEAD]


def prompts_digest(arrays: Arrays) -> str | None:
    """A hash of the prompts on trial, if there are any."""
    return digest_of({PREFIXES: arrays[PREFIXES]}) if PREFIXES in arrays else None


def with_settled_trial(model: Model) -> Model:
    """With the lead added up or, if some part that stands was not taught under them, no prompts."""
    if PREFIXES not in model.arrays and not any(
        TRIAL_HEAD in at.summaries for at in model.all_parts
    ):
        return model
    has_prompts = PREFIXES in model.arrays and model.card.tasks > 0
    if has_prompts and all(TRIAL_HEAD in part.summaries for _, part in model.counted):
        standing = {cell[0] for _, part in model.counted for cell in part.cells}
        lead = sum(model.assignment.tasks[task].lead for task in sorted(standing))
        lead += model.inherited[0].lead if model.inherited else 0
        return model.with_arrays({**model.arrays, LEAD: np.array(lead, np.float32)})
    inherited = [
        replace(state, parts=_plain(state.parts), heads={HEAD: state.heads[HEAD]})
        for state in model.inherited
    ]
    arrays = without(model.arrays, TRIAL, FITTED + TRIAL)
    return Model.of(model.card, arrays, _plain(model.parts), inherited)


def _plain(parts: Sequence[Part]) -> list[Part]:
    return [replace(part, summaries={HEAD: part.summaries[HEAD]}) for part in parts]
