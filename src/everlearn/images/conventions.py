"""The names that data sets give to folders and columns that are not classes."""

import re
from collections.abc import Collection, Iterable

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|holdout)"
    r"|(?P<validation>val(?:id(?:ation)?)?|eval(?:uation)?|dev))(?:set|data|images|imgs)?"
)
CONTAINER = re.compile(r"(image|img|photo|picture|pic|frame|file|jpe?g|png|set|data(set)?)s?")
ANNOTATION = re.compile(r"(label|annotation|mask|meta(data)?|list|thumb(nail)?)s?|gt|ground|truth")
# Words that only qualify a split, as in public_test, is_valid or train_v2.
QUALIFIER = re.compile(r"public|private|is|in|for|v|\d+")
UNLABELLED = re.compile(
    r"un(?P<opposite>label+ed|sorted|classified|categori[sz]ed)( images| photos)?"
    r"|to (sort|label)|(new|untitled) folder( \d+)?"
)
MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?"
    r"|nov(ember)?|dec(ember)?"
)
BATCH = re.compile(
    r"(week|day|month|task|batch|session|sitting|visit|shoot|round|site|shift|line) (\d+|[a-z])"
    rf"( \d+)*|.*\b(20\d\d ?\d\d ?\d\d|\d\d? \d\d? 20\d\d|\d+ ({MONTH})|({MONTH}) \d+)\b.*"
)
SITTING = re.compile(
    r"(s|take|run|part|cam|camera|video|clip|seq) (\d+|[a-z])|dcim|1\d\d [a-z]{3,5}|morning"
    rf"|afternoon|evening|(mon|tues|wednes|thurs|fri|satur|sun)?day|{MONTH}|night|old|new|front"
    r"|back|side|top|bottom|left|right"
)


def words(name: str) -> list[str]:
    """In lower case, however they were joined: trainImages, train_images or train2017."""
    return [word.lower() for word in WORD.findall(name)]


def split_of(name: str) -> str | None:
    """train, validation or test, if the name has a word for one."""
    return next((found.lastgroup for found in map(SPLIT.fullmatch, words(name)) if found), None)


def subject_of(name: str) -> tuple[str, ...]:
    """Its words but those for a split, for images or for labels: ("seg",) for seg_train_images."""
    usual = (SPLIT, QUALIFIER, CONTAINER, ANNOTATION)
    return tuple(word for word in words(name) if not any(each.fullmatch(word) for each in usual))


def is_container(name: str) -> bool:
    """Such as images, JPEGImages or images_001."""
    return _only(CONTAINER, name)


def is_annotation(name: str) -> bool:
    return _only(ANNOTATION, name)


def splits_among(names: Iterable[str]) -> list[str]:
    """Those that differ only in their split, as seg_train and seg_test do."""
    by_subject: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        if split := split_of(name):
            by_subject.setdefault(subject_of(name), {})[split] = name
    for subject, splits in by_subject.items():
        if len(splits) > 1 and ("train" in splits or not subject):
            return sorted(splits.values())
    return []


def unlabelled_among(names: Collection[str]) -> set[str]:
    """Those that stand for no class. Beside "labeled", "unlabeled" is a class of bottles."""
    plain = {name: " ".join(words(name)) for name in names}
    found = ((name, UNLABELLED.fullmatch(text)) for name, text in plain.items())
    return {name for name, match in found if match and match["opposite"] not in plain.values()}


def is_batch(name: str) -> bool:
    """Whether it names a delivery of photos and hardly a class, such as week2 or a date."""
    return bool(BATCH.fullmatch(" ".join(words(name))))


def is_sitting(name: str) -> bool:
    """Whether it may say when or how one class's photos were taken, such as monday or front."""
    return is_batch(name) or bool(SITTING.fullmatch(" ".join(words(name))))


def _only(kind: re.Pattern[str], name: str) -> bool:
    letters = [word for word in words(name) if not word.isdigit()]
    return bool(letters) and all(map(kind.fullmatch, letters))
