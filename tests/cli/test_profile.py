"""`everlearn profile`"""

import json

from helpers.marks import needs_torch


@needs_torch
def test_profile(run, backbone):
    result = json.loads(run("profile", "--method", "cps", "--backbone", backbone, "--json")[1])
    steps = [(step["step"], step["images"]) for step in result["steps"]]
    assert steps == [("train prompts", 16), ("train head", 16), ("predict", 16), ("predict", 1)]
    prompts, head = result["steps"][:2]
    assert prompts["working_memory_bytes"] > head["working_memory_bytes"] > 0
    words = ["profile", "--random-weights", "--size", 14, "--repeats", 1]
    out = run(*words)[1]
    assert ("train" in out, "predict" in out, "GFLOP/s" in out) == (False, True, True)
    out = run(*words, "--set", "prompts=shared")[1]
    assert ("train prompts" in out, "train head" in out, "GFLOP/s" in out) == (True, False, True)
