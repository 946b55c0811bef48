"""`everlearn learn`"""

import socket

from helpers.commands import everlearn
from helpers.marks import needs_torch


@needs_torch
def test_prompts_that_were_asked_for_get_a_verdict(run, backbone, photos, tmp_path):
    flags = ["--backbone", backbone, "--set", "prompts=shared"]
    assert "Plain features are in use" in run("learn", tmp_path / "m", photos / "first", *flags)[1]


def test_a_flat_folder_takes_a_label_and_a_twin_is_refused(run, backbone, photos, tmp_path):
    model, red = tmp_path / "model", photos / "first" / "red"
    assert run("learn", model, red, "--label", "Red apple", "--backbone", backbone)[0] == 0
    assert run("learn", model, red / "0.png", "--label", "Red apple")[0] == 0
    assert "100.0% on 8 images" in run("eval", model, red, "--label", "Red apple")[1]
    status, _, noted = run("learn", model, red, "--label", "red_apple")
    assert (status, "'red_apple' is only another spelling of 'Red apple'" in noted) == (1, True)
    assert "Did you mean" in run("forget", model, "red apple")[2]


def test_with_no_network_the_message_says_how_to_bring_the_weights(photos, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        words = ("learn", tmp_path / "model", photos / "first")
        done = everlearn(*words, check=False, HF_HUB_CACHE=str(tmp_path), **hub)
    [line] = done.stderr.splitlines()  # so there were no retries
    assert (done.returncode, "into a folder" in line) == (1, True)


def test_a_command_with_nothing_new_does_not_write_the_file(model, photos, run):
    before = model.stat()
    assert "nothing new" in run("learn", model, photos / "first")[1]
    assert (model.stat().st_ino, model.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
