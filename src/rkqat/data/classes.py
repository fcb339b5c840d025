"""Matches a data set's categories to a model's classes, by name."""

import logging
from collections import Counter
from collections.abc import Sequence

from rkqat.data.samples import Dataset
from rkqat.errors import RkqatError

log = logging.getLogger(__name__)


def match_classes(dataset: Dataset, model_names: Sequence[str]) -> dict[int, int]:
    """The model's class index for each category id that the model knows."""
    if dataset.categories is None:
        return {index: index for index in range(len(model_names))}
    known = [_key(name) for name in model_names]
    if list(map(_key, dataset.categories.values())) == known:
        return {id: index for index, id in enumerate(dataset.categories)}

    used = {box.category for sample in dataset.train + dataset.val for box in sample.boxes}
    used_names = {_key(dataset.categories[id]) for id in used}
    # Roboflow adds an unused parent category, often with the name of its only child.
    categories = {
        id: name
        for id, name in dataset.categories.items()
        if id in used or _key(name) not in used_names
    }
    repeats = Counter(map(_key, categories.values()))
    matches = {}
    for id, name in categories.items():
        if _key(name) in known:
            if repeats[_key(name)] > 1 or known.count(_key(name)) > 1:
                raise RkqatError(f"Two classes are named {name!r}, so they cannot be told apart.")
            matches[id] = known.index(_key(name))

    unknown = [name for id, name in categories.items() if id in used and id not in matches]
    if not matches or (used and not used & matches.keys()):
        raise RkqatError(
            f"The model knows none of the data's classes. The data has "
            f"{_listing(unknown or list(categories.values()))}; the model has "
            f"{_listing(model_names)}. Train the float model on these classes first."
        )
    if unknown:
        log.warning("Not scored or trained, as the model has no such class: %s.", _listing(unknown))
    return matches


def _key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _listing(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
