"""`everlearn info`"""

from everlearn.cli import options
from everlearn.cli.opening import require_not_exported
from everlearn.cli.terminal import say, say_json, say_table


def info(model: options.Model, json: options.Json = False) -> None:
    """Show a model's classes, method, backbone and history."""
    from everlearn.store.model_file import ModelFiles, format_of

    require_not_exported(model)
    stored = ModelFiles().read(model)
    card, change, version = stored.card, stored.last_change, format_of(model)
    if json:
        say_json(
            {
                "format": version,
                "method": card.method,
                "backbone": card.backbone.name,
                "backbone_sha256": card.backbone.sha256,
                "size": card.preprocessing.size,
                "range": card.preprocessing.range,
                "region": card.preprocessing.region,
                "precision": card.precision,
                "settings": card.settings,
                "classes": card.classes,
                "tasks": len(card.history),
                "history": card.history,
                "undo": change,
            }
        )
        return
    say_table(
        [
            ("method", card.method),
            ("backbone", f"{card.backbone.name} (hash {card.backbone.sha256[:12]})"),
            ("size", str(card.preprocessing.size)),
            ("region", ",".join(f"{at:g}" for at in card.preprocessing.region or ()) or "whole"),
            ("precision", card.precision),
            ("format", str(version)),
            ("tasks", str(len(card.history))),
            ("classes", f"{len(card.classes)}: {', '.join(card.classes)}"),
            ("undo", f"takes back {change}" if change else "nothing"),
        ]
    )
    if levels := card.preprocessing.range:
        say(f"In 16-bit images, {levels[0]} is black and {levels[1]} is white.")
    if card.settings.get("replay") == "reservoir":
        say(f"This file keeps images: up to {card.settings['replay.images']}, and more to undo.")
    say()
    say_table([(name, str(value)) for name, value in card.settings.items()])
    say()
    rows: list[tuple[str, ...]] = [
        ("task", "learned", "classes", "images", "epochs", "seed", "seconds", "held out", "prompts")
    ]
    for number, task in enumerate(card.history, 1):
        counts = (len(task.classes), sum(task.classes.values()), task.epochs, task.seed)
        held_out = "-" if task.held_out_accuracy is None else f"{task.held_out_accuracy:.1%}"
        found = (f"{task.seconds:.1f}", held_out, task.prompts or "-")
        rows.append((str(number), task.time, *map(str, counts), *found))
    say_table(rows)
