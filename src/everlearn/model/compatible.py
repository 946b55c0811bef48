"""Which models' statistics describe the same features, and so can be added up."""

from everlearn.errors import EverlearnError
from everlearn.model.card import Card


def require_statistics(card: Card, name: str, *, doing: str) -> None:
    if not card.is_frozen:
        raise EverlearnError(
            f"{name} has the method {card.method}, with head={card.settings.get('head')} and "
            f"prompts={card.settings.get('prompts')}. {doing} needs class statistics of fixed "
            "features, as auto, slda and ncm keep."
        )


def traits_of(card: Card) -> dict[str, object]:
    """All that decides its features and its head, by the names that users know."""
    images, backbone = card.preprocessing, card.backbone
    # The other settings say only how prompts are trained, and those are compared as they are.
    slots = {"head", "images"} | ({"tokens"} if card.settings.get("tokens") == "merged" else set())
    settings = {name: each for name, each in card.settings.items() if name.split(".")[0] in slots}
    pools = [f"{pool.statistic} after {pool.after} blocks" for pool in card.pools]
    return {
        "backbone": backbone.sha256,
        "method": card.method,
        "size": images.size,
        "features": " + ".join(["class token", *pools]),
        "pooling of features": card.pools,
        "normalisation": (images.mean, images.std),
        "backbone's heads, eps and antialiasing": (
            backbone.heads,
            backbone.eps,
            backbone.antialias,
        ),
        "tokens": "all",
        **settings,
    }


class Likeness:
    """Takes models one by one, and raises at the first that differs from the others."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[object, str, str]] = {}
        """For each trait: its value, that in words, and the first model that had it."""
        self.range: tuple[int, int] | None = None
        """That of those that have met 16-bit images."""

    def require(self, card: Card, name: str) -> None:
        require_statistics(card, name, doing="Merging")
        traits = traits_of(card)
        if levels := card.preprocessing.range:
            self.range = traits["range of 16-bit values"] = levels
        for trait, value in traits.items():
            words = f"{card.backbone.name} ({value!s:.12})" if trait == "backbone" else str(value)
            first, first_words, first_name = self._first.setdefault(trait, (value, words, name))
            if value != first:
                raise EverlearnError(
                    f"{first_name} and {name} differ in {trait}: {first_words} and {words}. "
                    "Their statistics do not add up. Make all models with the same options."
                )
