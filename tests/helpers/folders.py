"""Folders of empty files, and the labelled images that are found in them."""

from everlearn.images.find import find_labelled


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, *given, **options):
    """Each image's path from `root`, and its label."""
    task = find_labelled(*given, **options)
    paths = (image.absolute().relative_to(root).as_posix() for image in task.images)
    return list(zip(paths, task.labels, strict=True))
