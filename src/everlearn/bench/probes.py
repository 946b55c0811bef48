"""Looking into a model: FLOPs, latency, drift, a pool's use and the patches kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from everlearn.bench.records import Inference
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.predict import predict
from everlearn.encoders.encoder import Encoder, OnnxEncoder
from everlearn.images.sources import Pixels
from everlearn.recipes.recipe import Recipe
from everlearn.runtime.iterators import chunks
from everlearn.runtime.machine import median_seconds
from everlearn.runtime.random import Key

BATCH, POOL_IMAGES = 32, 200
# A pool has collapsed if the few prompts that one image takes get this share of all choices.
COLLAPSED = 2 / 3
DRIFT_IMAGES, DRAWN_IMAGES, DRAWN_SIDE = 32, 6, 224


def dense_multiply_adds(encoder: Encoder, view: Pixels) -> int:
    """The cost of one image. `attend` never replays a CUDA graph, which would go uncounted."""
    with encoder.counting_multiply_adds() as total:
        encoder.attend(view)
        return total()


def inference(loaded: LoadedModel, paths: Sequence[str], *, batches: bool) -> Inference:
    """Of `predict` on a decoded image, so that the data's file format plays no part."""
    [view], device, flops = _views(loaded, paths, 1), loaded.runtime.device, None
    if loaded.backbone.other is None:
        flops = dense_multiply_adds(loaded.method.classifier.encoder, view)
    one = median_seconds(lambda: predict(loaded, [view]), device, repeats=9)
    many = median_seconds(lambda: predict(loaded, [view] * BATCH), device, 3) if batches else None
    return Inference(flops, one, many)


def pool_use(loaded: LoadedModel, paths: Sequence[str]) -> list[list[float]]:
    """For each block with a pool, each prompt's share of the choices."""
    if loaded.recipe.query is None:
        return []
    import torch

    encoder, images = _torch_encoder(loaded), []
    network, vit = encoder.network, encoder.vit
    for view in _views(loaded, paths, min(POOL_IMAGES, len(paths))):
        with torch.no_grad():
            queries = network.queries_of(vit, encoder.pixels([view]))
            images.append([block[0].cpu().numpy() for block in network.prompts.use(queries)])
    sums = (np.sum(block, axis=0) for block in zip(*images, strict=True))
    return [(each / each.sum()).tolist() for each in sums]


def collapse(use: list[list[float]], recipe: Recipe) -> list[str]:
    """A warning, if a few prompts take nearly all the choices."""
    few = getattr(recipe.prompts, "chosen", 1)
    if not use or 3 * few > len(use[0]):
        return []
    share = np.mean([sum(sorted(block)[-few:]) for block in use])
    return [f"{few} of {len(use[0])} prompts take {share:.0%} of the choices."] * bool(
        share > COLLAPSED
    )


def class_tokens(loaded: LoadedModel, paths: Sequence[str]) -> np.ndarray:
    """[blocks, images, D] at unit length, as they leave each block of the prompted pass."""
    encoder, seen, images = _torch_encoder(loaded), list[np.ndarray](), []

    def record(block: object, inputs: object, output: Any) -> None:
        [token] = output[0] if block is encoder.vit.last_block else output[:, 0]
        seen.append(token.cpu().numpy().copy())

    blocks = (*encoder.vit.blocks, encoder.vit.last_block)
    hooks = [block.register_forward_hook(record) for block in blocks]
    try:
        for view in _views(loaded, paths, DRIFT_IMAGES):
            encoder.attend(view)
            images.append(seen[-len(hooks) :])  # any query pass came before
    finally:
        for hook in hooks:
            hook.remove()
    tokens = np.stack(images, axis=1)
    return tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)


def drift(then: np.ndarray, now: np.ndarray) -> list[float]:
    """1 − cosine, in a form that does not round a small one away."""
    return (np.square(then - now).sum(axis=-1) / 2).mean(axis=-1).tolist()


def draw_patches(loaded: LoadedModel, paths: Sequence[str], key: Key, file: Path) -> None:
    """A row of test views, and below it the same with the patches of one draw left bright."""
    encoder, columns = _torch_encoder(loaded), list[np.ndarray]()
    side = loaded.backbone.patch_grid
    patch = loaded.backbone.image_size // side
    for image, view in enumerate(_views(loaded, paths, DRAWN_IMAGES)):
        query = encoder.vit(encoder.vit.embed(encoder.pixels([view])))
        noise = key.rng("patches", image=image).gumbel(size=(1, side**2))
        kept = loaded.recipe.tokens.kept(query, encoder.engine.upload(noise.astype(np.float32)))
        assert kept is not None
        brightness = np.full(side**2, 0.2)
        brightness[kept[0].tolist()] = 1
        grid = brightness.reshape(side, side)
        dimmed = view * np.kron(grid, np.ones((patch, patch)))[..., None]
        for_page = (
            Image.fromarray(each.astype(np.uint8)).resize((DRAWN_SIDE,) * 2, Image.Resampling.BOX)
            for each in (view, dimmed)
        )
        columns.append(
            np.vstack([np.array(ImageOps.expand(each, 3, "white")) for each in for_page])
        )
    Image.fromarray(np.hstack(columns)).save(file)


def _views(loaded: LoadedModel, paths: Sequence[str], count: int) -> list[Pixels]:
    """Of images spread over the list, and so over its classes. Others stand in for bad files."""
    step = max(1, len(paths) // count)
    spread = (Path(path) for start in range(step) for path in paths[start::step])
    return next(chunks(loaded.reader.test_views(spread, {}), count))


def _torch_encoder(loaded: LoadedModel) -> Any:
    """The encoder that answers, in the form whose blocks can be looked into."""
    encoder = loaded.method.classifier.encoder
    if not isinstance(encoder, OnnxEncoder):
        return encoder
    prefixes = encoder.prefixes if encoder.prefixes.size else None
    return loaded.backbone.torch_encoder(loaded.recipe).with_prefixes(prefixes)
