"""The methods by name."""

import logging
import os
import sys
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from everlearn.errors import EverlearnError, cause_of, require
from everlearn.images.views import Views
from everlearn.recipes.parts import (
    L2P,
    OWN,
    Coda,
    Consistency,
    Consistent,
    Critical,
    Distillation,
    Dual,
    Linear,
    MaskedLinear,
    Merged,
    Projection,
    QueryPool,
    Reservoir,
    Sgd,
    Statistics,
    Uniform,
)
from everlearn.recipes.recipe import Recipe, Training

IMPORT_VARIABLE = "EVERLEARN_IMPORT"

log = logging.getLogger(__name__)


class CatalogueEntry(NamedTuple):
    summary: str
    recipe: Recipe
    module: str = __name__
    """The one that added it."""


TRIAL_TOKENS = Uniform(drop=0.6)
_ONE_STAGE = Coda(query=OWN, attention=False)
# The papers' 5e-5 for every weight destroys DINOv2's features, and leaves a new head untrained.
_FINE_TUNING = Recipe(head=Linear(), training=Training(rate=5e-6, head_rate=0.01, backbone=True))

DEFAULT_METHOD = "auto"
METHODS = {
    "auto": CatalogueEntry(
        "Class statistics of frozen features. With prompts=shared, it also tries prompts.",
        Recipe(
            head=Statistics(),
            # These two are for its prompts, if it is given any.
            tokens=TRIAL_TOKENS,
            training=Training(epochs=16, epoch_images=256, rate=0.03),
            images=Views(least_area=0.5, test="whole"),
        ),
    ),
    "cps": CatalogueEntry(
        "CPS-Prompt: CODA-Prompt trained on the critical patches, then its head alone.",
        Recipe(Coda(), Critical(), training=Training(prompt_share=0.4)),
    ),
    "coda": CatalogueEntry("CODA-Prompt: a growing pool, mixed by a query pass.", Recipe(Coda())),
    "coda-tome": CatalogueEntry("CODA-Prompt with token merging.", Recipe(Coda(), Merged())),
    "coda-patchdrop": CatalogueEntry(
        "CODA-Prompt trained on random patches.", Recipe(Coda(), Uniform())
    ),
    "os-prompt": CatalogueEntry(
        "OS-Prompt: one pass, in which each block's class token is its query.", Recipe(_ONE_STAGE)
    ),
    "os-prompt++": CatalogueEntry(
        "OS-Prompt, its queries guided in training by a reference network.",
        Recipe(_ONE_STAGE, loss=QueryPool()),
    ),
    "os-l2p": CatalogueEntry("Deep L2P's pools in one pass.", Recipe(L2P(query=OWN, blocks=5))),
    "os-dual": CatalogueEntry("DualPrompt's pools in one pass.", Recipe(Dual(query=OWN))),
    "l2p": CatalogueEntry(
        "L2P: the best five prompts of a fixed pool, in one block.", Recipe(L2P())
    ),
    "deep-l2p": CatalogueEntry("L2P in five blocks.", Recipe(L2P(blocks=5))),
    "dual-prompt": CatalogueEntry(
        "DualPrompt: a shared prompt, and one for each task.", Recipe(Dual())
    ),
    "c-prompt": CatalogueEntry(
        "C-Prompt: tokens for each task, trained to agree with the other tasks'.",
        Recipe(
            Consistent(),
            loss=Consistency(),
            optimiser=Sgd(),
            training=Training(rate=0.01, schedule="half-cosine", clip=0),
        ),
    ),
    "ft": CatalogueEntry(
        "Fine-tuning of every weight, which forgets. Stores the backbone.", _FINE_TUNING
    ),
    "er": CatalogueEntry(
        "Fine-tuning with replay. Keeps thousands of your images in the model file.",
        replace(_FINE_TUNING, replay=Reservoir()),
    ),
    "lwf": CatalogueEntry(
        "Fine-tuning that distils the previous model.",
        replace(_FINE_TUNING, head=MaskedLinear(), loss=Distillation()),
    ),
    "joint": CatalogueEntry(
        "The upper bound: fine-tuning on all classes as one task.",
        replace(_FINE_TUNING, training=replace(_FINE_TUNING.training, single_task=True)),
    ),
    "ncm": CatalogueEntry(
        "The nearest class mean of frozen features, by cosine.",
        Recipe(head=Statistics(features="class", score="plain-cosine", views=1)),
    ),
    "slda": CatalogueEntry(
        "Streaming linear discriminant analysis of frozen features.",
        Recipe(head=Statistics(features="class", score="linear", views=1)),
    ),
    "ranpac": CatalogueEntry(
        "RanPAC: ridge regression on a wide random projection of frozen features.",
        Recipe(head=Projection()),
    ),
}


def all_methods() -> dict[str, CatalogueEntry]:
    """With those that installed packages add, and the files that the user has named."""
    _import_extensions()
    return METHODS


def recipe_of(method: str) -> Recipe:
    known = METHODS if method in METHODS else all_methods()
    require(
        method in known,
        f"There is no method {method!r}. If a file adds it, start the command with `everlearn "
        f"--import FILE.py`. The known methods are: {', '.join(known)}.",
    )
    return known[method].recipe


def import_file(file: Path) -> None:
    """Run a file that adds methods. As for a script, the modules beside it can be imported."""
    require(file.is_file() and file.suffix == ".py", f"There is no Python file at {file}.")
    sys.path.append(str(file.parent))
    try:
        found = import_module(file.stem).__file__
    except Exception as error:
        raise EverlearnError(
            f"Cannot import {file}: {type(error).__name__}: {cause_of(error)}. Run it with Python "
            "to see where."
        ) from error
    require(
        found is not None and file.samefile(found),
        f"Python has another module named {file.stem}. Give {file} another name.",
    )


@cache
def _import_extensions() -> None:
    for name in filter(None, os.environ.get(IMPORT_VARIABLE, "").split(os.pathsep)):
        import_file(Path(name))
    for entry in entry_points(group="everlearn.methods"):
        try:
            entry.load()
        except Exception as error:  # one broken package must not take the others with it
            log.warning("Cannot load the methods of %s: %s.", entry.value, cause_of(error))
