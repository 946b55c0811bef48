"""What an exported graph says of itself, as JSON under keys of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from everlearn.errors import EverlearnError, cause_of

FORMAT = 2
PREFIX = "everlearn."
INPUT, FEATURES = "images", "features"

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


@dataclass(frozen=True)
class ExportPreprocessing:
    size: Annotated[int, msgspec.Meta(gt=0)]
    view: Literal["centre", "whole"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    """Both only for the record: the graph applies them itself."""
    range: tuple[int, int] | None = None
    """The 16-bit values that become black and white."""
    region: tuple[Share, Share, Share, Share] | None = None
    filter: Literal["bicubic", "bilinear"] = "bicubic"


@dataclass(frozen=True)
class Metadata:
    classes: list[str]
    preprocessing: ExportPreprocessing
    threshold: float | None
    """Images of less `similarity` are unknown. None if none is."""
    method: str
    backbone_sha256: str
    precision: str
    version: str | None = None
    """The model's. An export of format 1 has none."""
    format: int = FORMAT

    def texts(self) -> dict[str, str]:
        return {
            PREFIX + key: msgspec.json.encode(each).decode() for key, each in vars(self).items()
        }

    @classmethod
    def of(cls, texts: Mapping[str, str], path: Path) -> "Metadata":
        if (version := texts.get(f"{PREFIX}format")) is None:
            raise EverlearnError(f"{path} was not exported by everlearn. Use `everlearn export`.")
        if version not in map(str, range(1, FORMAT + 1)):
            raise EverlearnError(f"{path} was exported by a newer everlearn. Upgrade this one.")
        try:
            names = [at.name for at in fields(cls) if PREFIX + at.name in texts]
            return msgspec.convert(
                {at: msgspec.json.decode(texts[PREFIX + at]) for at in names}, cls
            )
        except msgspec.DecodeError as error:
            raise EverlearnError(
                f"The metadata of {path} is damaged ({cause_of(error)}). Export it again."
            ) from error
