"""`python -m everlearn`, which is how `torchrun` and a sweep start the command."""

from everlearn.cli.app import main

if __name__ == "__main__":
    main()
