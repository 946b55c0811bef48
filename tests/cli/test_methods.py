"""`everlearn methods`"""

import json

from helpers.marks import needs_torch


@needs_torch
def test_methods_are_listed_with_settings_that_set_takes(run, backbone, photos, tmp_path):
    code, out, _ = run("methods")
    assert code == 0
    assert "er: Fine-tuning with replay. Keeps" in out
    listed = json.loads(run("methods", "coda-tome", "--json")[1])
    flags = [f"--set={name}={value}" for name, value in listed["coda-tome"]["settings"].items()]
    learn = ["learn", tmp_path / "model", photos / "first", "--backbone", backbone, "--epochs", 1]
    code, out, _ = run(*learn, "--method", "er", *flags)
    assert (code, "Merging removes 32% of the tokens" in out) == (0, True)
    assert run("methods", "best")[0] == 2
