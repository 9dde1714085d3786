"""Tells a value that a mapping holds twice from a step that the port left out.

A layer and its last module return one tensor, which hooks then save under two names. But a port
that skips a norm or loses a residual also saves a copy of a right value.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.models.matching.sites import Site
from tensormatch.models.traces.trace import Trace, Value

Group = tuple[Value, ...]


class Copy(NamedTuple):
    original: Value
    is_explained: bool


def copies_in(sites: Sequence[Site], port: Trace) -> dict[Value, Copy]:
    """The values of a mapping that no site took, but that equal one that a site did.

    A copy is explained by its name, or by as many copies in another layer. So is one beside its
    original, if the reference returns that value as often and a later one is right. None is
    explained while some other value matches nothing, since the port is then in doubt.
    """
    if port.outputs is not None:
        return {}
    taken = {site.match.value for site in sites if site.match}
    groups = {value: group for group in _equal_values(port, taken) for value in group}
    returns: dict[Group, list[Site]] = defaultdict(list)
    for site in sites:
        match = site.match or (site.echo_of and site.echo_of.match)
        if match and site.place.kind != "input":
            returns[groups.get(match.value, (match.value,))].append(site)
    # A cache comes last, but holds earlier values.
    steps = [group for group, own in returns.items() if "." not in own[0].place.key.part]
    repeated = {group: own for group, own in returns.items() if len(group) > 1}
    roles = {group: [site.place.role for site in own] for group, own in repeated.items()}
    is_whole = taken.union(*repeated).issuperset(port.values)
    copies = {}
    for group, own in repeated.items():
        count, names = len(group), {name for site in own for name in site.place.key.spellings}
        others = (roles[other] for other in repeated if len(other) >= count)
        is_usual = sum(each[:count] == roles[group][:count] for each in others) > 1
        is_together = group[-1].position - group[0].position < count
        is_handed_on = is_together and count <= len(own) and group in steps[:-1]
        original = next(value for value in group if value in taken)
        for value in set(group) - taken:
            has_reason = value.origin in names or is_usual or is_handed_on
            copies[value] = Copy(original, is_whole and has_reason)
    return copies


def _equal_values(port: Trace, taken: set[Value]) -> Iterator[Group]:
    """The groups with the same bytes. Zeros are no copy, since they may never have been written."""
    sizes = {value.view.size for value in port.values if value not in taken}
    groups: dict[object, list[Value]] = defaultdict(list)
    for value in port.values:
        if value.view.size in sizes and (raw := np.ravel(value.view.read()).view(np.uint8)).any():
            groups[value.view.dtype, hashlib.sha256(raw.data).digest()].append(value)
    return map(tuple, groups.values())
