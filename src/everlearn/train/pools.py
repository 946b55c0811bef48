"""The papers' pools, from which each image chooses its prompts by a query."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everlearn.encoders.architecture import Architecture
from everlearn.recipes.parts import L2P, Coda, Consistent, Dual, OverBlocks
from everlearn.recipes.task import Task
from everlearn.train.prompts import (
    CURRENT,
    Prompts,
    Queries,
    frozen,
    new_rows,
    rows_of_classes,
    uniform,
)
from everlearn.train.vit import Prefixes


class Components(nn.Module):
    """For each prompted block: keys [M, D], attention [M, D] and flattened prompts [M, L·D]."""

    keys: nn.Parameter
    attention: nn.Parameter
    prompts: nn.Parameter

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, frozen(tensor))


class CodaPool(Prompts):
    """CODA-Prompt's pool (Smith et al., CVPR 2023), growing by a set number of components a task.

    Without attention vectors, and asked by each block's own class token, it is OS-Prompt's.
    Earlier tasks' components are held apart, so that no gradient is ever worked out for them.
    """

    def __init__(self, settings: Coda, shape: Architecture) -> None:
        super().__init__()
        self.settings = settings
        blocks, width = min(settings.blocks, shape.depth), shape.width
        widths = {"keys": width, "attention": width, "prompts": settings.length * width}
        if not settings.attention:
            del widths["attention"]
        empty = {name: torch.empty(blocks, 0, across) for name, across in widths.items()}
        self.names = list(widths)
        self.earlier = Components(empty)
        self.current = Components(empty)

    def begin_task(self, task: Task) -> None:
        """Freeze what there is, and add this task's components."""
        known = {name: self.joined(name) for name in self.names}
        count = self.settings.components
        rng = task.key.rng("prompts")
        self.earlier = Components(known)
        self.current = Components({name: new_rows(known[name], count, rng) for name in known})

    def trained(self) -> list[nn.Parameter]:
        return list(self.current.parameters())

    def forward(self, queries: Queries) -> Prefixes:
        """A block's prefix is Σ_m cos(q ⊙ a_m, k_m)·P_m."""
        keys = F.normalize(self.joined("keys"), dim=-1)
        attention = self.joined("attention") if self.settings.attention else torch.ones_like(keys)
        # Both sums of the cosine are products with the query, so q ⊙ a [B, M, D] is never formed.
        for_dots, for_norms = (attention * keys).mT, attention.square().mT
        pools = list(
            zip(for_dots, for_norms, self.earlier.prompts, self.current.prompts, strict=True)
        )

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            if block >= len(pools):
                return None
            query = queries.of(block, tokens)
            dots, squares, earlier, current = pools[block]
            cosines = (query @ dots) * (query.square() @ squares).clamp(min=1e-24).rsqrt()
            of_earlier, of_current = cosines.split([len(earlier), len(current)], dim=1)
            mixed = (of_earlier @ earlier).addmm(of_current, current)
            return mixed.unflatten(-1, (self.settings.length, -1))

        return prefix

    def use(self, queries: Queries) -> list[Tensor]:
        keys = self.joined("keys")
        attention = self.joined("attention") if self.settings.attention else torch.ones_like(keys)
        return [
            F.cosine_similarity(query[:, None] * attention[block], keys[block], dim=-1).abs()
            for block, query in queries.asked.items()
        ]

    def penalty(self) -> Tensor | None:
        """μ·mean((XXᵀ − I)²) for each of the three matrices, averaged over blocks."""
        if not self.settings.orthogonality:
            return None
        grams = torch.stack([rows @ rows.mT for rows in map(self.joined, self.names)])
        errors = grams - torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
        return self.settings.orthogonality * errors.square().mean(dim=(1, 2, 3)).sum()

    def joined(self, name: str) -> Tensor:
        """The keys, attention or prompts of all components so far."""
        return torch.cat([getattr(self.earlier, name), getattr(self.current, name)], dim=1)


class L2PPool(Prompts):
    """L2P's pool (Wang et al., CVPR 2022): each image takes the prompts whose keys suit it best.

    Each prompted block has keys [M, D] and prompts [M, L, D]. Every task trains them all.
    """

    def __init__(self, settings: L2P, shape: Architecture) -> None:
        super().__init__()
        self.settings = settings
        blocks, width = min(settings.blocks, shape.depth), shape.width
        self.keys = frozen(torch.zeros(blocks, settings.size, width))
        self.prompts = frozen(torch.zeros(blocks, settings.size, settings.length, width))

    def begin_task(self, task: Task) -> None:
        if task.key.task == 1:
            rng = task.key.rng("prompts")
            self.keys = frozen(uniform(self.keys, rng, 0, 1))
            self.prompts = frozen(uniform(self.prompts, rng, 0, 1))

    def trained(self) -> list[nn.Parameter]:
        return [self.keys, self.prompts]

    def forward(self, queries: Queries) -> Prefixes:
        pools = self.prompts.flatten(2).unbind()

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            if block >= len(pools):
                return None
            best = cosines(queries.of(block, tokens), self.keys[block]).topk(self.settings.chosen)
            halves = F.embedding(best.indices, pools[block]).unflatten(-1, (2, -1))
            # All the key halves, then all the value halves.
            return halves.transpose(1, 2).flatten(1).unflatten(1, (-1, tokens.shape[-1]))

        return prefix

    def use(self, queries: Queries) -> list[Tensor]:
        pairs = zip(queries.asked.values(), self.keys, strict=True)
        return [_nearest(query, keys, self.settings.chosen) for query, keys in pairs]

    def key_loss(self, queries: Queries, labels: Tensor, batch: int) -> Tensor:
        scores = (cosines(query, self.keys[block]) for block, query in queries.asked.items())
        best = [each.topk(self.settings.chosen).values for each in scores]
        return key_pull_loss(best, batch, self.settings.over_blocks)


class DualPool(Prompts):
    """DualPrompt (Wang et al., ECCV 2022): a prompt for all tasks, then an expert for each.

    `shared` is [blocks, L, D]. Each later block has keys [tasks, D] and prompts [tasks, L, D].
    Training reads only the current task's, so the earlier ones get no gradient.
    """

    def __init__(self, settings: Dual, shape: Architecture) -> None:
        super().__init__()
        self.settings = settings
        width = shape.width
        expert_blocks = min(settings.blocks, shape.depth) - settings.shared_blocks
        self.shared = frozen(torch.zeros(settings.shared_blocks, settings.shared_length, width))
        self.keys = frozen(torch.empty(expert_blocks, 0, width))
        self.prompts = frozen(torch.empty(expert_blocks, 0, settings.length, width))

    def begin_task(self, task: Task) -> None:
        rng = task.key.rng("prompts")
        if task.key.task == 1:
            self.shared = frozen(uniform(self.shared, rng, 0, 1))

        def with_new_expert(old: Tensor) -> nn.Parameter:
            new = uniform(old, rng, 0, 1, shape=(len(old), 1, *old.shape[2:]))
            return frozen(torch.cat([old, new], dim=1))

        self.keys = with_new_expert(self.keys)
        self.prompts = with_new_expert(self.prompts)

    def restored(self, classes: int) -> None:
        if classes and not self.keys.numel():
            raise ValueError("it has classes and no prompts for them")

    def trained(self) -> list[nn.Parameter]:
        return [self.shared, self.keys, self.prompts]

    def forward(self, queries: Queries) -> Prefixes:
        first = len(self.shared)
        current = [*self.shared, *self.prompts[:, CURRENT]]

        def prefix(block: int, tokens: Tensor) -> Tensor | None:
            if block >= len(current):
                return None
            if block >= first:
                query = queries.of(block, tokens)
                if queries.tasks is None:
                    best = cosines(query, self.keys[block - first]).argmax(dim=-1)
                    return self.prompts[block - first, best]
            return current[block].expand(tokens.shape[0], -1, -1)

        return prefix

    def use(self, queries: Queries) -> list[Tensor]:
        pairs = zip(queries.asked.values(), self.keys, strict=True)
        return [_nearest(query, keys, 1) for query, keys in pairs]

    def key_loss(self, queries: Queries, labels: Tensor, batch: int) -> Tensor:
        pairs = zip(queries.asked.values(), self.keys[:, CURRENT:], strict=True)
        chosen = [cosines(query, key) for query, key in pairs]
        return key_pull_loss(chosen, batch, self.settings.over_blocks)


class Routes(nn.Module):
    """A key [D] for each class of each task, so that a class that comes again has several."""

    tasks: Tensor
    classes: Tensor

    def __init__(self, keys: Tensor, tasks: Tensor, classes: Tensor) -> None:
        super().__init__()
        self.keys = frozen(keys)
        self.register_buffer("tasks", tasks)
        self.register_buffer("classes", classes)


class TaskTokens(Prompts):
    """C-Prompt's pool (Gao, Cen and Chang, CVPR 2024): tokens for each task, keys for each class.

    `tokens` is [tasks, 2, L, D]: a set for the first block, and one for a later block.
    """

    unnormed = True
    drifts = False

    def __init__(self, settings: Consistent, shape: Architecture) -> None:
        super().__init__()
        width = shape.width
        self.settings = settings
        self.joining_tokens = 2 * settings.length
        self.tokens = frozen(torch.empty(0, 2, settings.length, width))
        self.routes = Routes(
            keys=torch.empty(0, width),
            tasks=torch.empty(0, dtype=torch.long),
            classes=torch.empty(0, dtype=torch.long),
        )

    def begin_task(self, task: Task) -> None:
        """Add a key for each of the task's classes, and tokens that start as the last task's."""
        rng = task.key.rng("prompts")
        bound = self.tokens.shape[-1] ** -0.5
        drawn = uniform(self.tokens, rng, -bound, bound, shape=(1, *self.tokens.shape[1:]))
        old = self.routes
        classes = old.classes.new_tensor(task.classes)
        self.routes = Routes(
            torch.cat([old.keys, new_rows(old.keys[None], len(classes), rng)[0]]),
            torch.cat([old.tasks, torch.full_like(classes, len(self.tokens))]),
            torch.cat([old.classes, classes]),
        )
        start = self.tokens[CURRENT:] if len(self.tokens) else drawn
        self.tokens = frozen(torch.cat([self.tokens, start]))

    def keep(self, classes: list[int]) -> None:
        old = self.routes
        kept, numbers = rows_of_classes(old.classes, classes)
        self.routes = Routes(old.keys[kept], old.tasks[kept], numbers)

    def restored(self, classes: int) -> None:
        routed = set(self.routes.classes.tolist())
        tasks = set(self.routes.tasks.tolist())
        if routed != set(range(classes)) or not tasks <= set(range(len(self.tokens))):
            raise ValueError("its keys do not match its classes and tasks")

    def trained(self) -> list[nn.Parameter]:
        return [self.tokens, self.routes.keys]

    def joining(self, queries: Queries) -> Mapping[int, Tensor]:
        assert queries.fixed is not None
        tasks = queries.tasks
        count = len(self.tokens)
        if tasks is None:
            tasks = self.routes.tasks[cosines(queries.fixed, self.routes.keys).argmax(dim=-1)]
        # Only the current task's tokens get a gradient. It is given by number, or as `CURRENT`.
        current = (tasks % count == count - 1)[:, None, None, None]
        sets = torch.where(current, self.tokens[CURRENT], self.tokens.detach()[tasks])
        return {0: sets[:, 0], self.settings.second_block - 1: sets[:, 1]}

    def use(self, queries: Queries) -> list[Tensor]:
        assert queries.fixed is not None
        tasks = F.one_hot(self.routes.tasks, len(self.tokens)).float()
        return [_nearest(queries.fixed, self.routes.keys, 1) @ tasks]

    def key_loss(self, queries: Queries, labels: Tensor, batch: int) -> Tensor:
        """Cross-entropy of the cosines to all keys. Only the current task's learn from it."""
        assert queries.fixed is not None
        routes = self.routes
        current = routes.tasks == len(self.tokens) - 1
        keys = torch.where(current[:, None], routes.keys, routes.keys.detach())
        targets = ((routes.classes == labels[:, None]) & current).float()
        return F.cross_entropy(cosines(queries.fixed, keys), targets)


POOLS = {Coda: CodaPool, L2P: L2PPool, Dual: DualPool, Consistent: TaskTokens}


def cosines(query: Tensor, keys: Tensor) -> Tensor:
    """[B, D] and [M, D] -> [B, M]. Only the keys can learn from it."""
    return F.normalize(query.detach(), dim=-1) @ F.normalize(keys, dim=-1).T


def _nearest(query: Tensor, keys: Tensor, count: int) -> Tensor:
    """[B, M], with 1 for each of the keys that an image chooses."""
    return F.one_hot(cosines(query, keys).topk(count).indices, len(keys)).sum(dim=1).float()


def key_pull_loss(chosen: Sequence[Tensor], batch: int, over_blocks: OverBlocks) -> Tensor:
    """Each block's cosines to the keys that each image chose [B, K] -> the key loss.

    It is a sum over the batch, so a micro-batch's mean is scaled up to that.
    """
    losses = batch * (1 - torch.stack(list(chosen))).sum(dim=-1).mean(dim=-1)
    return losses.mean() if over_blocks == "mean" else losses.sum()
