"""Which parts and settings go together. Each refusal gives its reason."""

from everlearn.errors import require
from everlearn.recipes.catalogue import TRIAL_TOKENS
from everlearn.recipes.parts import (
    BACKBONE,
    L2P,
    OWN,
    Coda,
    Consistency,
    Consistent,
    Distillation,
    Dual,
    Linear,
    MaskedLinear,
    Merged,
    NoPrompts,
    QueryPool,
    Reservoir,
    SomePatches,
)
from everlearn.recipes.recipe import Recipe


def check_combination(recipe: Recipe, depth: int) -> None:
    """Raise a `SettingError` if the recipe makes no sense on a backbone of this depth."""
    prompts, tokens, head, loss = recipe.prompts, recipe.tokens, recipe.head, recipe.loss
    require(
        not (recipe.query == OWN and tokens.needs_query),
        f"tokens={tokens.name} scores patches in a query pass, and with prompts.query=own there "
        "is none. Use tokens=uniform or tokens=merged.",
    )
    require(
        not isinstance(tokens, SomePatches)
        or not isinstance(prompts, NoPrompts)
        or recipe.training.backbone
        or tokens == TRIAL_TOKENS,
        f"tokens={tokens.name} drops patches while prompts or the backbone train, and here neither "
        "does. Use tokens=all, or prompts=shared.",
    )
    if isinstance(prompts, L2P):
        require(
            prompts.chosen <= prompts.size,
            f"prompts.chosen must be at most the size, {prompts.size}.",
        )
    if isinstance(prompts, Dual):
        blocks = min(prompts.blocks, depth)
        require(
            prompts.shared_blocks < blocks, f"prompts.shared_blocks must be less than {blocks}."
        )
    if isinstance(prompts, Consistent):
        require(prompts.second_block <= depth, f"prompts.second_block must be at most {depth}.")
        require(
            recipe.query != OWN,
            "prompts=consistent are chosen before the first block, where every image has the "
            "same class token. Use prompts.query=backbone.",
        )
        require(
            not isinstance(tokens, Merged),
            "tokens=merged would merge prompts=consistent away, as they are ordinary tokens. Use "
            "tokens=uniform or tokens=critical.",
        )
    if recipe.training.backbone:
        require(
            isinstance(prompts, NoPrompts) and isinstance(head, Linear),
            "A backbone that trains leaves prompts, keys and class statistics out of date. Use "
            "prompts=none and head=linear with training.backbone.",
        )
    if isinstance(recipe.replay, Reservoir):
        require(
            type(head) is Linear and not isinstance(prompts, Consistent),
            "Stored images are of other tasks' classes, which only head=linear trains on, and "
            "which prompts=consistent have no current keys for. Change those, or use replay=none.",
        )
    require(
        not (recipe.training.reused_views and isinstance(loss, Distillation | Consistency)),
        f"loss={loss.name} trains the head on more than one feature of an image. Use "
        "training.reused_views=0, or loss=cross-entropy.",
    )
    if isinstance(loss, Distillation):
        require(
            isinstance(head, Linear),
            "loss=distillation holds a trained head's logits in place. Use head=linear, or "
            "loss=cross-entropy.",
        )
    if isinstance(loss, Consistency):
        require(
            isinstance(prompts, Consistent) and isinstance(head, MaskedLinear),
            "loss=consistency compares the tasks' own prompts and heads. Use prompts=consistent "
            "with head=masked-linear, or loss=cross-entropy.",
        )
    if isinstance(loss, QueryPool):
        require(
            isinstance(prompts, Coda) and recipe.query == OWN,
            "loss=qr trains the blocks' own queries, which only prompts=coda passes a gradient "
            "to. Use that with prompts.query=own, or loss=cross-entropy.",
        )
        _check_reference(loss, depth)


def check_added_loss(recipe: Recipe) -> None:
    """Refuse one that training would pass over. Only for new models: stored ones must open."""
    if not hasattr(loss := recipe.loss, "build"):
        return
    require(
        not isinstance(recipe.prompts, NoPrompts) or isinstance(recipe.head, Linear),
        f"loss={loss.name} would never be used, as nothing here trains by gradients. Use "
        "prompts=shared, or head=masked-linear.",
    )
    require(
        not recipe.training.reused_views,
        f"loss={loss.name} needs images, which the epochs that reuse features do not have. Use "
        "training.reused_views=0.",
    )


def _check_reference(loss: QueryPool, depth: int) -> None:
    require(loss.reference != OWN, "A query cannot be its own reference. Use backbone.")
    require(
        loss.reference_blocks <= (depth if loss.reference == BACKBONE else 0),
        f"loss.reference_blocks cuts short the backbone alone, after at most {depth} blocks. "
        "Use fewer, or 0 for the whole reference.",
    )
    require(
        loss.form == "paper" or (loss.cosine and loss.softmax),
        "loss.form=program compares features, with no cosine or softmax to switch off. Use "
        "loss.form=paper.",
    )
