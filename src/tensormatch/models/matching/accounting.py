"""Fails a port for values that found no counterpart, where leaving them out would hide a fault."""

import math
from collections.abc import Mapping, Sequence

from tensormatch.check.criteria.baseline import Rounding
from tensormatch.core.boxes import Shape
from tensormatch.core.view import View
from tensormatch.models.matching.copies import Copy, copies_in
from tensormatch.models.matching.judging import Judge
from tensormatch.models.matching.precision import FLOAT32
from tensormatch.models.matching.sites import Site, Verdict, healed
from tensormatch.models.traces.keys import encloses
from tensormatch.models.traces.trace import Trace, Value
from tensormatch.report.entry import Entry, Side

_RESULTS = {"", "logits", "out", "output", "outputs", "result"}
"""What people call a model's result, when they save it beside its layers."""


def ends_of(sites: Sequence[Site]) -> list[Site]:
    """The reference's results. A mapping's are its last floats, and any tokens or loss after."""
    whole = [site for site in sites if not site.is_last_token]
    last = max((place for place, site in enumerate(whole) if site.variable), default=0)
    return [site for site in whole if site.is_public] or whole[last:]


def require_accounted(sites: Sequence[Site], port: Trace, judge: Judge) -> None:
    """Fail a mapping with a value that matches nothing, where the reference's last ones are lost.

    A mapping does not say which value is the result, so it may end early. But a value that is left
    over may be the result gone wrong.
    """
    if port.outputs is not None or any(site.failed for site in sites):
        return
    taken = {site.match.value for site in sites if site.match}
    spare, sound = [value for value in port.values if value not in taken], healed(sites)
    whole = (site for site in sites if not site.is_last_token)
    lost = [s for s in whole if s.variable and not (s.match or s.echo_of or s in sound)]
    widths = {site.shape[-1:] for site in sites if site.match}
    for place, end in enumerate(ends_of(sites)):
        if not judge.selects(end.place.key):
            continue
        made = end.echo_of or end
        parts = (site.match for site in sites if site.is_last_token and end in site.sources)
        match = end.match or made.match or next(parts, None)
        if match and match.layout and end.is_public and isinstance(match.layout.picked, tuple):
            _refuse(end, f"{match.value.origin} has its values in another order")
            return
        is_lost = not (match or made in sound)
        for value in _meant_as(end, sites, port, is_first=not place, is_lost=is_lost):
            if not match or (
                value in spare and _contradicts(value.view, match.value.view, end, judge)
            ):
                _refuse(end, _not_the_result(value, sites))
                return
        if not is_lost:
            continue
        like = [made] if place else lost
        sizes, names = {site.size for site in like}, {str(site.place) for site in like}
        suspects = [
            value
            for value in spare
            if value.view.size in sizes
            or value.origin in names
            or _is_as_wide(value.view.shape, end.shape, widths)
        ]
        copies = copies_in(sites, port) if suspects else {}
        if suspects := _unexplained(suspects, copies):
            left = list(dict.fromkeys([*suspects, *spare]))
            _refuse(end, f"nothing in actual matches it, and {_left_over(left, copies)}")
            return


def require_last_step(sites: Sequence[Site], results: Sequence[Value], judge: Judge) -> None:
    """Fail a port whose result is an earlier value of a mapping, in the shape of its last one."""
    if any(site.failed for site in sites):
        return
    for end in ends_of([site for site in sites if judge.selects(site.place.key)])[:1]:
        reached = (site for site in sites if site.match and site.match.value in results)
        if not end.match and (early := next((s for s in reached if s.shape == end.shape), None)):
            _refuse(end, f"the port returns {early.place}, as if the last step were left out")


def require_like_other_layers(sites: Sequence[Site], port: Trace, judge: Judge) -> None:
    """Fail a value that resembles nothing, where the port has a right one in other layers.

    Later values need not show it: attention that is nearly uniform hardly depends on its queries.
    Only values that keep their batch and tokens apart count, since an expert's may be reordered.
    """
    if not (port.outputs is None or port.has_modules) or any(site.failed for site in sites):
        return
    taken = {match.value for site in sites if (match := site.match or site.candidate)}
    taken |= {site.refused for site in sites if site.refused}
    copies = copies_in(sites, port)
    values = _unexplained(port.values, copies)
    positions = {value: position for position, value in enumerate(values)}
    found: dict[object, tuple[int, Shape]] = {}
    absent: list[tuple[Site, object, int]] = []
    role, position = None, -1
    for site in (site for site in sites if site.place.kind == "output" and not site.echo_of):
        context = role, site.place.role, site.shape
        if site.match:
            value = site.match.value
            found[context] = positions[value] - position, value.view.shape
            role, position = site.place.role, positions[value]
        elif site.variable and len(site.shape) > 2 and not (site.candidate or site.refused):
            absent.append((site, context, position))
    for site, key, start in absent:
        step, shape = found.get(key, (0, ()))
        for value in values[start + step :][:1] if step > 0 else ():
            if value not in taken and value.view.shape == shape and judge.selects(site.place.key):
                known = f"other layers have it, and {value.origin} lies in its place"
                left = [value, *(each for each in values if not (each in taken or each is value))]
                _refuse(site, f"{known}, but {_left_over(left, copies)}")
                return


def _unexplained(values: Sequence[Value], copies: Mapping[Value, Copy]) -> list[Value]:
    return [value for value in values if not (value in copies and copies[value].is_explained)]


def _left_over(values: Sequence[Value], copies: Mapping[Value, Copy]) -> str:
    """What is known of values without a counterpart, and how to show that they are right."""
    if strangers := [value.origin for value in values if value not in copies]:
        return (
            f"nothing in expected matches {', '.join(strangers[:3])}; "
            "if no module of expected returns such a value, leave it out"
        )
    return (
        f"{values[0].origin} only repeats {copies[values[0]].original.origin}, as if a step were "
        "left out; if it is meant to, save that value once"
    )


def _meant_as(
    end: Site, sites: Sequence[Site], port: Trace, is_first: bool, is_lost: bool
) -> list[Value]:
    """The values that stand for a result.

    They have its key. Or they are not named after a module, and either have a usual name of results
    or lack only what follows the last module, such as a cap on the logits.
    """
    if not end.is_public:
        return []
    keyed = [value for value in port.values if value.origin in (end.place.key.part, str(end.place))]
    if not is_first:
        return keyed
    values = [value for value in port.values if value.origin in _RESULTS]
    inner = [site for site in sites if site.place.kind == "output"]
    last = max((place for place, site in enumerate(inner) if site.match), default=None)
    if is_lost and last is not None:
        site, module = inner[last], inner[last].place.key.module
        is_last = all(encloses(each.place.key.module, module) for each in inner[last:])
        values += [site.match.value] if site.match and is_last and site.shape == end.shape else []
    named = {site.match.value for site in sites if site.firm and site.match}
    return keyed + [value for value in values if value not in named]


def _not_the_result(value: Value, sites: Sequence[Site]) -> str:
    """Why a value cannot be the result, and the name under which a mapping may end with it."""
    inner = (site for site in sites if site.place.kind == "output")
    site = next((site for site in inner if site.match and site.match.value is value), None)
    if site is None:
        return f"{value.origin!r} is named as the result, but does not match it"
    reason = f"{value.origin!r} is the output of {site.place}, as if the last step were left out"
    if site.firm or site.place.key.call > 1:  # A name stands for a module's first call.
        return reason
    return f"{reason}; to end there on purpose, name it {site.place.key.module!r}"


def _contradicts(named: View, matched: View, end: Site, judge: Judge) -> bool:
    """Whether two values of the port have one shape, but differ by more than a cast explains."""
    if named.shape != matched.shape:
        return False
    rounding = Rounding(unit=FLOAT32.unit(named.dtype, matched.dtype))
    mask = judge.mask(end.place.key, end.shape) if named.shape == end.shape else None
    return not judge.verdict(end.place, named, matched, mask, rounding).passed


def _is_as_wide(shape: Shape, end: Shape, others: set[Shape]) -> bool:
    """Whether it may be the logits of some tokens, or those of a padded or shortened vocabulary."""
    if len(shape) == len(end) > 2 and (shape[:-2], shape[-1]) == (end[:-2], end[-1]):
        return abs(shape[-2] - end[-2]) <= end[-2] / 3 or end[-1:] not in others
    if not (shape and end) or end[-1:] in others:
        return False
    if len(end) > 2 and math.prod(shape) * end[-2] == math.prod(end):
        return True
    return shape[-1:] not in others and abs(shape[-1] - end[-1]) <= end[-1] / 3


def _refuse(end: Site, reason: str) -> None:
    entry = Entry(str(end.place), expected=Side("tensor", end.shape))
    entry.fail("values", reason)
    end.verdict = Verdict(entry, math.inf)
