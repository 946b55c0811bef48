"""CPS-Prompt as one would first write it in PyTorch: the baseline of `speed.py`."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

SIZE, DEPTH, PROMPTED, COMPONENTS, LENGTH, BATCH = 224, 12, 5, 10, 8, 16
DROP, TEMPERATURE, PROMPT_SHARE = 0.4, 0.1, 0.4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}
        )

    def forward(self, tokens, prefix):
        queries, keys, values = self.attn.qkv(self.norm1(tokens)).chunk(3, dim=-1)
        if prefix is not None:
            keys = torch.cat([prefix[:, : LENGTH // 2], keys], dim=1)
            values = torch.cat([prefix[:, LENGTH // 2 :], values], dim=1)
        q, k, v = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in (queries, keys, values))
        attention = (q @ k.mT / 8).softmax(dim=-1)
        tokens = tokens + self.attn.proj((attention @ v).transpose(1, 2).flatten(2))
        return tokens + self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(tokens)))), attention, values


class ViT(nn.Module):
    """Its weights have timm's names."""

    def __init__(self, width, patch):
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch, patch)})
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + (SIZE // patch) ** 2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(DEPTH))
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, images, prefixes=(), kept=None):
        """The class token and the patches' scores."""
        patches = self.patch_embed.proj(images).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], dim=1)
        tokens = tokens + self.pos_embed
        if kept is not None:
            tokens = tokens.take_along_dim(F.pad(kept + 1, (1, 0))[..., None], dim=1)
        for index, block in enumerate(self.blocks):
            prefix = prefixes[index] if index < len(prefixes) else None
            tokens, attention, values = block(tokens, prefix)
        return self.norm(tokens)[:, 0], (attention[:, :, 0].sum(1) * values.norm(dim=-1))[:, 1:]


class CpsPrompt(nn.Module):
    def __init__(self, vit, classes):
        super().__init__()
        width = vit.cls_token.shape[-1]
        self.vit, self.head = vit.requires_grad_(False), nn.Linear(width, classes)
        self.keys, self.attention, self.prompts = (
            nn.Parameter(F.normalize(torch.randn(PROMPTED, COMPONENTS, across), dim=-1))
            for across in (width, width, LENGTH * width)
        )

    def features(self, images, sample=False):
        with torch.no_grad():
            query, scores = self.vit(images)
        kept = None
        if sample:
            count = scores.shape[1] - int(DROP * scores.shape[1])
            kept = ((scores / TEMPERATURE).softmax(dim=-1) + 1e-12).multinomial(count)
        asked = query[None, :, None] * self.attention[:, None]
        weights = F.cosine_similarity(asked, self.keys[:, None], dim=-1)
        return self.vit(images, (weights @ self.prompts).unflatten(-1, (LENGTH, -1)), kept)[0]

    def learn(self, files, labels, epochs):
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        optimiser, device = torch.optim.Adam(trained, 1e-3), self.keys.device
        for epoch in range(epochs):
            prompting = epoch < int(PROMPT_SHARE * epochs)
            for batch in torch.randperm(len(files)).split(BATCH):
                images = torch.stack([read(files[at], crop=True) for at in batch]).to(device)
                with torch.set_grad_enabled(prompting):
                    features = self.features(images, sample=prompting)
                optimiser.zero_grad()
                F.cross_entropy(self.head(features), labels[batch].to(device)).backward()
                nn.utils.clip_grad_norm_(trained, 1)
                optimiser.step()
        return float(self.head.bias.detach().sum())  # which waits for a GPU to finish

    @torch.no_grad()
    def predict(self, file):
        return int(self.head(self.features(read(file)[None].to(self.keys.device))).argmax())


def read(file, crop=False):
    with Image.open(file) as image:
        side = np.random.default_rng().uniform(0.08, 1) ** 0.5 if crop else 1
        box = (0, 0, side * image.width, side * image.height)
        square = image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BICUBIC, box)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 127.5 - 1
