"""From a backbone's name to its weights file, downloading only what is not on disk."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from everlearn.encoders.config import CONFIG, PREPROCESSOR, Unsupported, read_config
from everlearn.errors import EverlearnError, cause_of
from everlearn.runtime.libraries import silence_hub

DEFAULT_BACKBONE = "facebook/dinov2-small"
# timm has several weights for each size, and they give different results, so the tags are pinned.
PAPER_BACKBONES = {
    "vit-tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit-small": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit-base": "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
SHARD_INDEXES = tuple(f"{name}.index.json" for name in WEIGHTS)
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
HUB_SECONDS = 10

Vet = Callable[[Path], object]
"""A check of the folder with the configuration, which may refuse before the long download."""

log = logging.getLogger(__name__)


class Located(NamedTuple):
    """Where a backbone's weights file is."""

    name: str
    """A name that finds the backbone from any working directory."""
    weights: Path
    revision: str | None = None
    """The hub's commit, since a repository can change."""


def locate(backbone: str, vet: Vet = read_config, flag: str = "--backbone") -> Located:
    """The weights for a new model, with all their configuration beside them."""
    if local := _local(backbone, flag):
        return local
    with _asking_hub(backbone, flag) as repository:
        weights = _cached(repository, None)
        if weights is None or not _has_config(repository, weights.parent):
            weights = _download(repository, weights.parent.name if weights else None, vet)
        return Located(backbone, weights, weights.parent.name)


def locate_again(backbone: str, revision: str | None) -> Iterator[Located]:
    """Where a stored model's weights may be, the nearest first. Its card has the configuration."""
    if local := _local(backbone, "--backbone"):
        yield local
        return
    from_hub: list[Path] = []
    with _asking_hub(backbone, "--backbone") as repository:
        from huggingface_hub.errors import RevisionNotFoundError

        for each in dict.fromkeys([revision, None]):
            weights = _cached(repository, each)
            if weights and weights not in from_hub:
                from_hub.append(weights)
                yield Located(backbone, weights, weights.parent.name)
        if revision:
            with suppress(RevisionNotFoundError):  # the repository's history was rewritten
                yield Located(backbone, _download(repository, revision, read_config), revision)
        if not from_hub:
            weights = _download(repository, None, read_config)
            yield Located(backbone, weights, weights.parent.name)


def _local(backbone: str, flag: str) -> Located | None:
    path = Path(backbone).expanduser().absolute()
    if backbone and path.is_file():
        return Located(str(path), path)
    if backbone and path.is_dir():
        return Located(str(path), _weights_among(lambda name: _if_file(path / name)))
    if backbone.startswith((".", "/", "~")) or backbone.endswith(WEIGHTS_SUFFIXES):
        raise EverlearnError(
            f"There is no backbone at {backbone}. Give {flag} the place where it is now."
        )
    return None


def _if_file(path: Path) -> Path | None:
    return path if path.is_file() else None


def _weights_among(find: Callable[[str], Path | None]) -> Path:
    """The first weights file that `find` gives, of those that we can read."""
    for name in WEIGHTS:
        if weights := find(name):
            return weights
    if any(map(find, SHARD_INDEXES)):
        raise EverlearnError(
            "This backbone's weights are sharded into several files, and everlearn reads one. Save "
            'it with save_pretrained(folder, max_shard_size="50GB"), and give that folder.'
        )
    raise Unsupported(f"it has no {' or '.join(WEIGHTS)}")


@contextmanager
def _asking_hub(backbone: str, flag: str) -> Iterator[str]:
    """Gives the repository's name, and explains what the hub fails with."""
    silence_hub()
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield PAPER_BACKBONES.get(backbone, backbone)
    except (Unsupported, EverlearnError):
        raise
    except GatedRepoError as error:
        raise EverlearnError(
            f"The backbone {backbone!r} is gated. Accept its terms on Hugging Face, and set "
            "HF_TOKEN to a token of that account."
        ) from error
    except RepositoryNotFoundError as error:
        raise EverlearnError(
            f"There is no folder {backbone!r} here, and no such model on Hugging Face. Check the "
            "spelling or, if it is private, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's other errors, and its HTTP library, vary by version
        raise EverlearnError(
            f"Backbone {backbone!r} is not whole on this machine and could not be downloaded "
            f"({cause_of(error)}). Check the name, or copy its {CONFIG}, {PREPROCESSOR} and "
            f"{WEIGHTS[0]} into a folder and give {flag} that folder."
        ) from error


def _cached(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repository, name, revision=revision) for name in WEIGHTS)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _has_config(repository: str, snapshot: Path) -> bool:
    """Whether the whole configuration is cached. transformers' AutoModel leaves some of it out."""
    from huggingface_hub import try_to_load_from_cache

    if not (snapshot / CONFIG).is_file():
        return False
    # The cache also remembers the files that a repository does not have.
    asked = try_to_load_from_cache(repository, PREPROCESSOR, revision=snapshot.name) is not None
    return asked or _is_timms(snapshot / CONFIG)


def _is_timms(config: Path) -> bool:
    return b'"architecture"' in config.read_bytes()


def _download(repository: str, revision: str | None, vet: Vet) -> Path:
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def fetch_if_present(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name, revision=config.parent.name))
        except LocalEntryNotFoundError:  # the hub did not answer, so the file may well exist
            raise
        except EntryNotFoundError:
            return None

    # A download retries for minutes, so one request first shows whether the hub is there at all.
    url = hf_hub_url(repository, CONFIG, revision=revision)
    get_session().head(url, timeout=HUB_SECONDS)
    get_hf_file_metadata(url)  # raises the hub's own error if the repository is missing or gated
    config = Path(hf_hub_download(repository, CONFIG, revision=revision))
    # File by file, so that weights are fetched only for a usable model, and in one format alone.
    vet(config.parent)
    if not _is_timms(config):  # whose layout has no such file
        fetch_if_present(PREPROCESSOR)
    log.info("Downloading %s, once.", repository)
    return _weights_among(fetch_if_present)
