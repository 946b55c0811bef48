"""What learning a task showed, in class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from everlearn.results import Confusion, Verdict, confusions

CONFUSABLE_SHARE = 0.25


@dataclass(frozen=True)
class Findings:
    epochs: int
    held_out: Sequence[tuple[int, int]] = ()
    """The true and the best class of each image that was held out."""
    lookalikes: Sequence[tuple[int, int]] = ()
    """Each class of one image, which cannot be held out, that passes for another; and that one."""
    prompts: Verdict | None = None

    @property
    def accuracy(self) -> float | None:
        right = sum(truth == answer for truth, answer in self.held_out)
        return right / len(self.held_out) if self.held_out else None

    def confusable(self, names: Sequence[str]) -> list[Confusion]:
        """Mistakes too common to be chance."""
        mistakes = confusions([(names[truth], names[answer]) for truth, answer in self.held_out])
        common = [each for each in mistakes if each.images > 1 and each.share >= CONFUSABLE_SHARE]
        return common + [Confusion(names[new], names[old], 1, 1.0) for new, old in self.lookalikes]
