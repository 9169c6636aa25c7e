"""The probe must not keep a script's objects alive: a sweep makes a new model for every trial."""

import weakref
from typing import Any


def forget_unused(*lists: list[Any]) -> None:
    """Drop from these lists whatever nothing else refers to."""
    references = [[weakref.ref(item) for item in items] for items in lists]
    for items in lists:
        items.clear()
    for items, kept in zip(lists, references, strict=True):
        items.extend(item for reference in kept if (item := reference()) is not None)
