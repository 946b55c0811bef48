"""What `speed.py` races against, if it is there: the CPS-Prompt authors' program."""

import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import textbook
import torch


class Authors(textbook.CpsPrompt):
    """Their network, from a clone of github.com/laymond1/cps-prompt, in the textbook's loop."""

    def __init__(self, clone, vit, classes):
        super().__init__(vit, classes)
        # In place of its own package, which would import every method and their dependencies.
        sys.modules["models"] = package = ModuleType("models")
        package.__path__ = [str(clone / "models")]
        from models.cps_prompt_utils import model

        width, side = vit.cls_token.shape[-1], vit.patch_embed.proj.kernel_size[0]
        settings = SimpleNamespace(
            vit_type={192: "tiny", 384: "small"}[width],
            reduction_ratio=textbook.DROP,
            sampling="critical_score",
            temperature=textbook.TEMPERATURE,
            n_tasks=10,
            e_prompt_pool_size=10 * textbook.COMPONENTS,
            e_prompt_length=textbook.LENGTH,
            e_prompt_layer_idx=list(range(textbook.PROMPTED)),
            ortho_mu=0.0,
        )
        theirs = model.VisionTransformer
        with (
            patch.object(model.timm, "create_model", lambda *_, **__: vit),
            patch.object(
                model, "VisionTransformer", lambda **at: theirs(**at | {"patch_size": side})
            ),
        ):
            pool = [settings.e_prompt_pool_size, textbook.LENGTH, 0.0]
            self.network = model.PromptModel(settings, classes, True, "coda", pool)
        self.network.head = torch.nn.Identity()  # the loop has its own

    def features(self, images, sample=False):
        found = self.network(images, train=sample, feat=not sample)
        return found[0] if sample else found
