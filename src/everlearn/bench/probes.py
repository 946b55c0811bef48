"""Looking into a model: FLOPs, latency, drift, a pool's use and the patches kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from everlearn.bench.records import InferenceCost
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import predict
from everlearn.encoders.encoder import Encoder, OnnxEncoder
from everlearn.images.sources import Pixels
from everlearn.recipes.recipe import Recipe
from everlearn.runtime.iterators import chunks
from everlearn.runtime.machine import median_seconds
from everlearn.runtime.random import Key

LATENCY_BATCH = 32
POOL_IMAGES = 200
# A pool has collapsed if the few prompts that one image takes get this share of all choices.
COLLAPSED_SHARE = 2 / 3
DRIFT_IMAGES = 32
DRAWN_IMAGES = 6
DRAWN_SIDE = 224  # pixels
DROPPED_BRIGHTNESS = 0.2


def dense_multiply_adds(encoder: Encoder, view: Pixels) -> int:
    """The cost of one image. `attend` never replays a CUDA graph, which would go uncounted."""
    with encoder.counting_multiply_adds() as total:
        encoder.attend(view)
        return total()


def inference_cost(loaded: LoadedModel, paths: Sequence[str], *, time_batch: bool) -> InferenceCost:
    """The cost of `predict` on a decoded image, so that the data's file format plays no part."""
    [view] = _sample_views(loaded, paths, 1)

    def latency(images: int, repeats: int) -> float:
        batch = [view] * images
        return median_seconds(lambda: predict(loaded, batch), loaded.runtime.device, repeats)

    flops = None
    if loaded.backbone.other is None:
        flops = dense_multiply_adds(loaded.method.classifier.encoder, view)
    return InferenceCost(
        flops=flops,
        latency_seconds=latency(1, repeats=9),
        batch_latency_seconds=latency(LATENCY_BATCH, repeats=3) if time_batch else None,
    )


def pool_use(loaded: LoadedModel, paths: Sequence[str]) -> list[list[float]]:
    """For each block with a pool, each prompt's share of the choices."""
    if loaded.recipe.query is None:
        return []
    import torch

    encoder = _torch_encoder(loaded)
    use_by_image = []
    for view in _sample_views(loaded, paths, min(POOL_IMAGES, len(paths))):
        with torch.no_grad():
            queries = encoder.network.queries_of(encoder.vit, encoder.pixels([view]))
            blocks = encoder.network.prompts.use(queries)
            use_by_image.append([block[0].cpu().numpy() for block in blocks])
    totals_by_block = [np.sum(uses, axis=0) for uses in zip(*use_by_image, strict=True)]
    return [(totals / totals.sum()).tolist() for totals in totals_by_block]


def collapse_warning(use: list[list[float]], recipe: Recipe) -> str | None:
    """A warning if a few prompts take nearly all the choices, given the result of `pool_use`."""
    chosen = getattr(recipe.prompts, "chosen", 1)
    if not use or len(use[0]) < 3 * chosen:  # in so small a pool, a large share is natural
        return None
    share = np.mean([sum(sorted(block)[-chosen:]) for block in use])
    if share > COLLAPSED_SHARE:
        return f"{chosen} of {len(use[0])} prompts take {share:.0%} of the choices."
    return None


def class_tokens(loaded: LoadedModel, paths: Sequence[str]) -> np.ndarray:
    """The class tokens that leave each block of the prompted pass, at unit length.

    The shape is [blocks, images, D].
    """
    encoder = _torch_encoder(loaded)
    blocks = (*encoder.vit.blocks, encoder.vit.last_block)
    recorded: list[np.ndarray] = []

    def record(block: object, inputs: object, output: Any) -> None:
        [token] = output[0] if block is encoder.vit.last_block else output[:, 0]
        recorded.append(token.cpu().numpy().copy())

    tokens_by_image = []
    hooks = [block.register_forward_hook(record) for block in blocks]
    try:
        for view in _sample_views(loaded, paths, DRIFT_IMAGES):
            encoder.attend(view)
            tokens_by_image.append(recorded[-len(blocks) :])  # any query pass came before these
    finally:
        for hook in hooks:
            hook.remove()
    tokens = np.stack(tokens_by_image, axis=1)
    return tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)


def cosine_drift(then: np.ndarray, now: np.ndarray) -> list[float]:
    """The mean of 1 − cosine between two results of `class_tokens`, for each block."""
    # For unit vectors this equals 1 − cosine, and it does not round a small distance away.
    return (np.square(then - now).sum(axis=-1) / 2).mean(axis=-1).tolist()


def draw_patches(loaded: LoadedModel, paths: Sequence[str], key: Key, file: Path) -> None:
    """Save a row of test views, and below it the same with the patches of one draw left bright."""
    encoder = _torch_encoder(loaded)
    side = loaded.backbone.patch_grid
    patch = loaded.backbone.image_size // side
    columns = []
    for number, view in enumerate(_sample_views(loaded, paths, DRAWN_IMAGES)):
        query = encoder.vit(encoder.vit.embed(encoder.pixels([view])))
        noise = key.rng("patches", image=number).gumbel(size=(1, side**2))
        kept = loaded.recipe.tokens.kept(query, encoder.engine.upload(noise.astype(np.float32)))
        assert kept is not None
        brightness = np.full(side**2, DROPPED_BRIGHTNESS)
        brightness[kept[0].tolist()] = 1
        by_pixel = np.kron(brightness.reshape(side, side), np.ones((patch, patch)))
        columns.append(np.vstack([_tile(view), _tile(view * by_pixel[..., None])]))
    Image.fromarray(np.hstack(columns)).save(file)


def _tile(pixels: np.ndarray) -> np.ndarray:
    """The image at the size that the report shows, with a white border."""
    image = Image.fromarray(pixels.astype(np.uint8))
    image = image.resize((DRAWN_SIDE, DRAWN_SIDE), Image.Resampling.BOX)
    return np.array(ImageOps.expand(image, border=3, fill="white"))


def _sample_views(loaded: LoadedModel, paths: Sequence[str], count: int) -> list[Pixels]:
    """Test views spread evenly over the list, and so over its classes. Bad files are replaced."""
    step = max(1, len(paths) // count)
    spread = (Path(path) for start in range(step) for path in paths[start::step])
    return next(chunks(loaded.reader.test_views(spread, {}), count))


def _torch_encoder(loaded: LoadedModel) -> Any:
    """The model's encoder on torch, whose blocks can be looked into as ONNX Runtime's cannot."""
    encoder = loaded.method.classifier.encoder
    if not isinstance(encoder, OnnxEncoder):
        return encoder
    prefixes = encoder.prefixes if encoder.prefixes.size else None
    return loaded.backbone.torch_encoder(loaded.recipe).with_prefixes(prefixes)
