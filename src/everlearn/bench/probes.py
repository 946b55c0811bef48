"""Looking into a model: FLOPs, latency, drift, a pool's use and the patches kept."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def counting(encoder: Encoder) -> Iterator[Callable[[], int]]:
    """Gives a function that says how many there have been so far, also in copies of the encoder."""
    with (_on_onnx if isinstance(encoder, OnnxEncoder) else _on_torch)(encoder) as total:
        yield total


def dense_multiply_adds(encoder: Encoder, view: Any) -> int:
    """Of one image. `attend` never replays a CUDA graph, which would run no hooks."""
    with counting(encoder) as total:
        encoder.attend(view)
        return total()


@contextmanager
def _on_onnx(encoder: Any) -> Iterator[Callable[[], int]]:
    shape, before = encoder.shape, Counter(encoder.passes)

    def of_pass(length: int) -> int:
        prefixes = [length * (block < len(encoder.prefixes)) for block in range(shape.depth)]
        dense = {"entering": shape.tokens, "leaving": shape.tokens}
        return shape.embedding_multiply_adds + sum(
            shape.multiply_adds(**dense, prefix=at) for at in prefixes
        )

    yield lambda: sum(
        of_pass(at) * count for at, count in (Counter(encoder.passes) - before).items()
    )


@contextmanager
def _on_torch(encoder: Any) -> Iterator[Callable[[], int]]:
    """A backward pass counts as the forward one did, or as two where the block's weights train."""
    import torch
    from torch.utils.module_tracker import ModuleTracker

    vit, shape, total = encoder.vit, encoder.vit.shape, 0
    lock, tracker = threading.Lock(), ModuleTracker()

    def count(block: Any, inputs: tuple[Any, ...], output: Any) -> None:
        nonlocal total
        (images, entering, _), prefix, last = inputs[0].shape, inputs[1], isinstance(output, tuple)
        forward = last * shape.embedding_multiply_adds + shape.multiply_adds(
            entering=entering,
            leaving=entering if last else output.shape[1],
            prefix=0 if prefix is None else prefix.shape[1],
        )
        passes = 0 if tracker.is_bw else 1  # a block that is recomputed was counted before
        if torch.is_grad_enabled() and (output[0] if last else output).requires_grad:
            passes += 1 + next(block.parameters()).requires_grad
        with lock:  # lanes run at once
            total += passes * images * forward

    hooks = [each.register_forward_hook(count) for each in (*vit.blocks, vit.last_block)]
    try:
        yield lambda: total
    finally:
        for hook in hooks:
            hook.remove()


BATCH, POOL_IMAGES = 32, 200
# A pool has collapsed if the few prompts that one image takes get this share of all choices.
COLLAPSED = 2 / 3
DRIFT_IMAGES, DRAWN_IMAGES, DRAWN_SIDE = 32, 6, 224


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
    encoder, shape, columns = _torch_encoder(loaded), loaded.backbone.shape, list[np.ndarray]()
    for image, view in enumerate(_views(loaded, paths, DRAWN_IMAGES)):
        query = encoder.vit(encoder.vit.embed(encoder.pixels([view])))
        noise = key.rng("patches", image=image).gumbel(size=(1, shape.patches))
        kept = loaded.recipe.tokens.kept(query, encoder.engine.upload(noise.astype(np.float32)))
        assert kept is not None
        brightness = np.full(shape.patches, 0.2)
        brightness[kept[0].tolist()] = 1
        grid = brightness.reshape(shape.size // shape.patch, -1)
        dimmed = view * np.kron(grid, np.ones((shape.patch, shape.patch)))[..., None]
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
