"""The installed command, in a process of its own."""

import os
import shutil
import subprocess
import sysconfig

COMMAND = shutil.which("everlearn", path=sysconfig.get_path("scripts"))


def everlearn(*words, check=True, **environment):
    done = subprocess.run(
        [COMMAND, *map(str, words)], capture_output=True, text=True, env=os.environ | environment
    )
    assert not check or done.returncode == 0, done.stderr
    return done
