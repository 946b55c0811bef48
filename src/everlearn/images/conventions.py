"""The names that data sets give to folders and columns that are not classes."""

import re

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|holdout)"
    r"|(?P<validation>val(?:id(?:ation)?)?|eval(?:uation)?|dev))(?:set|data|images|imgs)?"
)
CONTAINER = re.compile(r"(image|img|photo|picture|pic|frame|file|jpe?g|png|set|data(set)?)s?")
ANNOTATION = re.compile(r"(label|annotation|mask|meta(data)?|list)s?")
UNLABELLED = re.compile(
    r"un(label+ed|sorted|tagged|classified|categori[sz]ed)( images| photos)?|no label"
    r"|to (sort|label)|(new|untitled) folder( \d+)?"
)
SITTING = re.compile(
    r"(week|day|month|task|batch|session|sitting|visit|shoot|take|run|round|part|site|shift|cam"
    r"|camera)( \w+)?( \d+)*|(mon|tues|wednes|thurs|fri|satur|sun)day|morning|afternoon|evening"
    r"|night|old|new|front|back|side|top|bottom|left|right|.*\b20\d\d ?\d\d ?\d\d\b.*"
)


def words(name: str) -> list[str]:
    """In lower case, however they were joined: trainImages, train_images or train2017."""
    return [word.lower() for word in WORD.findall(name)]


def split_of(name: str) -> str | None:
    """train, validation or test, if the name has a word for one."""
    return next((found.lastgroup for found in map(SPLIT.fullmatch, words(name)) if found), None)


def subject_of(name: str) -> tuple[str, ...]:
    """Its words but those for a split, for images or for labels: ("seg",) for seg_train_images."""
    usual = (SPLIT, CONTAINER, ANNOTATION)
    return tuple(word for word in words(name) if not any(each.fullmatch(word) for each in usual))


def is_container(name: str) -> bool:
    """Such as images, JPEGImages or images_001."""
    return _only(CONTAINER, name)


def is_annotation(name: str) -> bool:
    return _only(ANNOTATION, name)


def is_unlabelled(name: str) -> bool:
    return bool(UNLABELLED.fullmatch(" ".join(words(name))))


def is_sitting(name: str) -> bool:
    """Whether it says when or from where photos were taken, such as week2, monday or a date."""
    return bool(SITTING.fullmatch(" ".join(words(name))))


def _only(kind: re.Pattern[str], name: str) -> bool:
    letters = [word for word in words(name) if not word.isdigit()]
    return bool(letters) and all(map(kind.fullmatch, letters))
