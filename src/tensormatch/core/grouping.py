"""Sorts items into groups by a key."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their key. Both the groups and their members keep the order of ``items``."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def largest_first(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The groups of `grouped`, from the largest to the smallest."""
    return sorted(grouped(items, key).values(), key=len, reverse=True)
