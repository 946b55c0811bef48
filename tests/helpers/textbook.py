"""A ViT for one image, written from the equations with loops, that shares no code with ours."""

import torch
import torch.nn.functional as F

HEADS, WIDTH, DEPTH = 2, 32, 12


def cos(first, second):
    return first @ second / first.norm() / second.norm()


def norm(weights, name, rows):
    return F.layer_norm(rows, [WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6)


def linear(weights, name, rows):
    return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def merged(rows, sizes, keys, pairs):
    odd = range(1, len(rows), 2)
    partner = {
        even: max(odd, key=lambda each, even=even: cos(keys[even], keys[each]))
        for even in range(2, len(rows), 2)
    }
    gone = sorted(partner, key=lambda even: -cos(keys[even], keys[partner[even]]))[:pairs]
    groups = [[even] for even in range(0, len(rows), 2) if even not in gone]
    groups += [[each, *(even for even in gone if partner[even] == each)] for each in odd]
    means = [sizes[group] @ rows[group] / sizes[group].sum() for group in groups]
    return torch.stack(means), torch.stack([sizes[group].sum() for group in groups])


def class_tokens(weights, image, prefix=lambda block, token: None, joining=None, pairs=0):
    """The class token as it enters each block, and as it leaves the last."""
    stem = (weights[f"patch_embed.proj.{name}"] for name in ("weight", "bias"))
    patches = F.conv2d(image, *stem, stride=8).flatten(1).T
    rows = torch.cat([weights["cls_token"][0], patches]) + weights["pos_embed"][0]
    sizes, tokens, joined = torch.ones(len(rows)), [], 1
    for block in range(DEPTH):
        name = f"blocks.{block}"
        if joining and block in joining:
            rows = torch.cat([rows[:joined], joining[block], rows[joined:]])
            sizes, joined = torch.ones(len(rows)), joined + len(joining[block])
        tokens.append(rows[0])
        normed = norm(weights, f"{name}.norm1", rows)
        queries, keys, values = linear(weights, f"{name}.attn.qkv", normed).chunk(3, dim=1)
        described, bias = sum(keys.chunk(HEADS, dim=1)), sizes.log()
        if (given := prefix(block, rows[0])) is not None:
            front_keys, front_values = given.chunk(2)
            keys, values = torch.cat([front_keys, keys]), torch.cat([front_values, values])
            bias = torch.cat([torch.zeros(len(front_keys)), bias])
        heads = zip(*(each.chunk(HEADS, dim=1) for each in (queries, keys, values)), strict=True)
        mixed = [(q @ k.T / (WIDTH / HEADS) ** 0.5 + bias).softmax(1) @ v for q, k, v in heads]
        rows = rows + linear(weights, f"{name}.attn.proj", torch.cat(mixed, dim=1))
        if pairs:
            rows, sizes = merged(rows, sizes, described, pairs)
        hidden = F.gelu(linear(weights, f"{name}.mlp.fc1", norm(weights, f"{name}.norm2", rows)))
        rows = rows + linear(weights, f"{name}.mlp.fc2", hidden)
    return [*tokens, rows[0]]


def feature(weights, image, **how):
    return norm(weights, "norm", class_tokens(weights, image, **how)[-1])


def cross_entropy(logits, target):
    return logits.exp().sum().log() - logits[target]
