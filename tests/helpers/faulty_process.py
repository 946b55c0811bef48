"""`everlearn learn` in a process that is killed or runs out of disk space."""

import os
import resource
import signal
import sys
import threading

from everlearn.cli import app


def learn(words, fault=None, amount=0):
    """`amount` is the seconds, the calls made while saving or the bytes, before the fault."""
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):  # which read that variable at its import
        torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if fault == "killed after a time":
        threading.Timer(amount, die).start()
    elif fault == "killed while saving":
        sys.setprofile(dying_in_call(amount))
    elif fault in ("killed within a write", "out of space"):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault == "out of space" else signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (amount, amount))
    sys.argv, sys.stdout = ["everlearn", "learn", *words], open(os.devnull, "w")  # noqa: PTH123, SIM115
    sys.stderr = sys.stdout
    os._exit(app.run())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dying_in_call(number):
    """Counts the calls and returns in `write_atomically`, as it writes the model itself."""

    def saves_model(frame):
        saving = frame is not None and frame.f_code.co_name == "write_atomically"
        return saving and frame.f_locals["path"].suffix != ".epoch"

    def watch(frame, event, argument):
        nonlocal number
        if saves_model(frame) or (event in ("call", "return") and saves_model(frame.f_back)):
            number -= 1
            if number < 0:
                die()

    return watch
