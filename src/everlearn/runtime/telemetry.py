"""Keeping libraries from reporting their use over the network."""

import os
import sys


def silence_hub() -> None:
    """Hugging Face's client describes the program around it with each request by default."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if constants := sys.modules.get("huggingface_hub.constants"):  # it read that at its import
        constants.HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]


def silence_onnxruntime() -> None:
    """Before its import. The call is for a host program that has imported it already."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
