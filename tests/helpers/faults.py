"""Making a call fail, and seeing what it left behind."""


def failing(error):
    """A stand-in for any function, which raises `error`."""

    def fail(*given, **named):
        raise error

    return fail


def files_left(folder):
    """The names in a folder, apart from lock files."""
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")
