"""From a backbone's name to its weights file, downloading only what is not on disk."""

import logging
from collections.abc import Callable
from pathlib import Path

from everlearn.backbone.config import CONFIG, PREPROCESSOR, Unsupported, read_config
from everlearn.errors import EverlearnError, cause_of

DEFAULT_BACKBONE = "facebook/dinov2-small"
# timm has several weights for each size, and they give different results, so the tags are pinned.
PAPER_BACKBONES = {
    "vit-tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit-small": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit-base": "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
HUB_SECONDS = 10

log = logging.getLogger(__name__)


def locate(
    backbone: str, vet: Callable[[Path], object] = read_config, flag: str = "--backbone"
) -> tuple[str, Path]:
    """A name that finds the backbone from any working directory, and its weights file.

    `vet` is given the folder with the configuration, and may refuse it before the long download.
    """
    path = Path(backbone).expanduser().absolute()
    if backbone and (path.is_dir() or path.is_file()):
        return str(path), _weights_in(path) if path.is_dir() else path
    if backbone.startswith((".", "/", "~")) or backbone.endswith(WEIGHTS_SUFFIXES):
        raise EverlearnError(
            f"There is no backbone at {backbone}. Give {flag} the place where it is now."
        )
    repository = PAPER_BACKBONES.get(backbone, backbone)
    try:
        return backbone, _cached(repository) or _download(repository, vet)
    except Unsupported:
        raise
    except Exception as error:  # the hub's errors, and its HTTP library, vary by version
        raise EverlearnError(
            f"Backbone {backbone!r} is not on this machine and could not be downloaded "
            f"({cause_of(error)}). Check the name, or copy its {CONFIG}, {PREPROCESSOR} and "
            f"{WEIGHTS[0]} into a folder and give {flag} that folder."
        ) from error


def _weights_in(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise Unsupported(f"the folder holds no {' or '.join(WEIGHTS)}")


def _cached(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in WEIGHTS:
        path = try_to_load_from_cache(repository, name)
        if isinstance(path, str) and Path(path).with_name(CONFIG).is_file():
            return Path(path)
    return None


def _download(repository: str, vet: Callable[[Path], object]) -> Path:
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def fetch_if_present(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name))
        except LocalEntryNotFoundError:  # the hub did not answer, so the file may well exist
            raise
        except EntryNotFoundError:
            return None

    # A download retries for minutes, so one request first shows whether the hub is there at all.
    get_session().head(hf_hub_url(repository, CONFIG), timeout=HUB_SECONDS)
    get_hf_file_metadata(hf_hub_url(repository, CONFIG))  # and this, in its words, what it lacks
    # Weights come last, so that weights in the cache mean that everything else is there too.
    config = Path(hf_hub_download(repository, CONFIG))
    vet(config.parent)
    if b'"architecture"' not in config.read_bytes():  # timm's layout has no such file
        fetch_if_present(PREPROCESSOR)
    log.info("Downloading %s, once.", repository)
    for name in WEIGHTS:
        if path := fetch_if_present(name):
            return path
    raise Unsupported(f"it has no {' or '.join(WEIGHTS)}")
