"""Saying what one device's renaming or forgetting has done to the others' classes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from everlearn.merging.ledger import NONE, State, Union
from everlearn.model.history import forgotten_in
from everlearn.names import listed
from everlearn.results import ADVICE

warn = partial(logging.getLogger(__name__).warning, extra=ADVICE)


def announce(union: Union, models: Sequence[State]) -> None:
    classes, changes = list(union.classes), dict[str, None]()
    gone, thinned = set[str](), set[str]()
    for state in models:
        sources = defaultdict[int, list[str]](list)
        for name, place in zip(state.classes, union.class_of_rows(state).tolist(), strict=True):
            sources[place].append(name)
        gone.update(sources.pop(NONE, ()))
        thinned.update(classes[place] for place in union.losing_images(state))
        for place, names in sources.items():
            if names != [classes[place]]:
                verb = "joins {} as {!r}" if len(names) > 1 else "renames {} to {!r}"
                changes[verb.format(listed(names), classes[place])] = None
    for change in changes:
        warn("The merge %s, after a rename on one model.", change)
    if lost := sorted(gone - set(classes)):
        warn("As one model did, the merge forgets %s.", listed(lost))
    back = set(_coming_back(union, models))
    if thinned := (thinned | gone.intersection(classes)) - back:
        warn("The merge leaves out images of %s that one model forgot.", listed(sorted(thinned)))
    if back:
        warn(
            "%s was forgotten on one model and is back, with the images that others were taught "
            "apart from it. Forget it in the merged model to remove those too.",
            listed(sorted(back)),
        )


def _coming_back(union: Union, models: Sequence[State]) -> Iterator[str]:
    names = {key: name for name, origin in union.classes.items() for key in origin.keys}
    classes = list(union.classes)
    for state in models:
        has = {classes[at] for at in union.class_of_rows(state).tolist() if at != NONE}
        for each in forgotten_in(union.history_of(state)):
            for name in {each.name, *map(names.get, each.keys)} - has:
                if name in union.classes:
                    yield name
