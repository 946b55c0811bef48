"""`everlearn info`"""

from everlearn.cli import options
from everlearn.cli.terminal import say, say_json, say_table


def info(model: options.Model, json: options.Json = False) -> None:
    """Show a model's classes, method, backbone and history."""
    from everlearn.store.model_file import FORMAT, read_card

    card = read_card(model)
    if json:
        backbone = {"backbone": card.backbone.name, "backbone_sha256": card.backbone.sha256}
        say_json({"format": FORMAT, "tasks": len(card.history), **vars(card), **backbone})
        return
    say_table(
        [
            ("method", card.method),
            ("backbone", f"{card.backbone.name} (hash {card.backbone.sha256[:12]})"),
            ("size", str(card.preprocessing.size)),
            ("format", str(FORMAT)),
            ("tasks", str(len(card.history))),
            ("classes", f"{len(card.classes)}: {', '.join(card.classes)}"),
        ]
    )
    say()
    say_table([(name, str(value)) for name, value in card.settings.items()])
    say()
    rows: list[tuple[str, ...]] = [
        ("task", "learned", "classes", "images", "epochs", "seed", "seconds")
    ]
    for number, task in enumerate(card.history, 1):
        counts = (len(task.classes), sum(task.classes.values()), task.epochs, task.seed)
        rows.append((str(number), task.time, *map(str, counts), f"{task.seconds:.1f}"))
    say_table(rows)
