"""Where and how a model is to run.

What runs a backbone is imported only when one is loaded, so `rename` and the like start quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from everlearn.model.file_format import read_model
from everlearn.model.model import Model
from everlearn.model.tensor_file import damaged

if TYPE_CHECKING:
    from everlearn.core.loaded_model import LoadedModel
    from everlearn.images.views import RegionLike
    from everlearn.recipes.settings import Value
    from everlearn.runtime.runtime import Runtime


@dataclass(frozen=True)
class LoadOptions:
    """None of this changes what a model has learned."""

    backbone: str | None = None
    """The backbone of a new model, or the place that a stored model's has moved to."""
    device: str = "cpu"
    memory: int | str | None = None
    precision: str | None = None

    @cached_property
    def runtime(self) -> "Runtime":
        """All the models that these options load share it, and so its cap and its backbones."""
        from everlearn.methods.backbone import choose_device
        from everlearn.runtime.runtime import Runtime

        return Runtime.of(choose_device(self.device), self.memory, self.precision)

    def new(
        self,
        *,
        method: str | None = None,
        size: int | None = None,
        settings: "Mapping[str, Value] | None" = None,
        region: "RegionLike | None" = None,
        random: bool = False,
    ) -> "LoadedModel":
        from everlearn.core.loaded_model import LoadedModel

        return LoadedModel.new(
            self.runtime,
            backbone=self.backbone,
            method=method,
            size=size,
            settings=settings,
            region=region,
            random=random,
        )

    def load(self, path: Path, model: Model | None = None) -> "LoadedModel":
        """The model at `path`, which is read unless it is given."""
        from everlearn.core.loaded_model import LoadedModel

        runtime = self.runtime
        return LoadedModel.of(model or read_model(path), runtime, path=path, backbone=self.backbone)

    def load_to_answer(self, path: Path) -> "LoadedModel":
        """A model that will never be changed lets go of its parts before the backbone is loaded."""
        from everlearn.stats.fitting import as_read

        try:
            model = as_read(read_model(path)).only_to_answer()
        except (ValueError, KeyError) as error:
            raise damaged(path, error) from error
        return self.load(path, model)

    def relocated(self, model: Model) -> Model:
        """The model with its backbone's new place, which is checked though nothing is loaded."""
        if self.backbone is None or model.card.settings.get("training.backbone"):
            return model
        from everlearn.encoders.weights import reload_weights

        return model.with_backbone(reload_weights(model.card, self.backbone).record)
