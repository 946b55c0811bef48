"""The few names that are known to be no class: splits, dates, and the likes of Unlabeled."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|holdout)"
    r"|(?P<validation>val(?:id(?:ation)?)?|eval(?:uation)?|dev))(?:set|data|images|imgs)?"
)
# What else the name of a split may say, as in public_test, is_valid, train_v2 or train_labels.
QUALIFIER = re.compile(
    r"public|private|is|in|for|v|\d+"
    r"|(image|img|photo|set|data(set)?|label|annotation|meta(data)?|list)s?"
)
UNLABELLED = re.compile(
    r"un(?P<opposite>label+ed|sorted|classified|categori[sz]ed)( images| photos)?"
    r"|to (sort|label)|(new|untitled) folder( \d+)?"
)
MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?"
    r"|nov(ember)?|dec(ember)?"
)
DATE = re.compile(
    rf"\b(20\d\d ?[01]\d ?[0-3]\d|20\d\d [01]\d|\d\d? \d\d? 20\d\d|\d+ ({MONTH})|({MONTH}) \d+)\b"
)


def words(name: str) -> list[str]:
    """A name's words in lower case, however joined: trainImages, train_images or train2017."""
    return [word.lower() for word in WORD.findall(name)]


def phrase_of(name: str) -> str:
    """A name's words with a space between each, which is the form that patterns here match."""
    return " ".join(words(name))


def split_named_in(name: str) -> str | None:
    """train, validation or test, if the name has a word for one."""
    for word in words(name):
        if match := SPLIT.fullmatch(word):
            return match.lastgroup
    return None


def subject_of(name: str) -> tuple[str, ...]:
    """A name's words, less those that describe a split: ("seg",) for seg_train_images."""
    return tuple(
        word for word in words(name) if not (SPLIT.fullmatch(word) or QUALIFIER.fullmatch(word))
    )


def is_split(name: str) -> bool:
    """Whether it names a split and nothing else, unlike train_station."""
    return bool(split_named_in(name)) and not subject_of(name)


def splits_among(names: Iterable[str]) -> list[str]:
    """The names that differ only in their split, as seg_train and seg_test do."""
    by_subject: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        if split := split_named_in(name):
            by_subject.setdefault(subject_of(name), {})[split] = name
    for subject, splits in by_subject.items():
        if len(splits) > 1 and ("train" in splits or not subject):
            return sorted(splits.values())
    return []


def unlabelled_among(names: Collection[str]) -> set[str]:
    """The names that stand for no class. Beside "labeled", "unlabeled" is a class of bottles."""
    phrases = {name: phrase_of(name) for name in names}
    unlabelled = set()
    for name, phrase in phrases.items():
        match = UNLABELLED.fullmatch(phrase)
        if match and match["opposite"] not in phrases.values():
            unlabelled.add(name)
    return unlabelled


def is_date(name: str) -> bool:
    return bool(DATE.search(phrase_of(name)))


def date_places(folders: Sequence[str]) -> set[int]:
    """The places of the nested folders that are dates, alone or together as in 2026/03/01."""
    places = {place for place, name in enumerate(folders) if is_date(name)}
    for start, end in combinations(range(len(folders) + 1), 2):
        if DATE.fullmatch(phrase_of("/".join(folders[start:end]))):
            places.update(range(start, end))
    return places
