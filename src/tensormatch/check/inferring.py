"""`infer_map`: lets inference propose a map, and judges it by a comparison of every value."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensormatch.backends.containers import Leaves
from tensormatch.check.comparison import Comparison
from tensormatch.check.options import Options, parse
from tensormatch.check.reporting import Progress, measure
from tensormatch.core.view import View
from tensormatch.core.words import IGNORE_DTYPE, first_few
from tensormatch.pairing.inference.proposing import Proposal, propose
from tensormatch.pairing.maps.applying import Applied, in_short
from tensormatch.pairing.maps.inferred import InferredMap
from tensormatch.pairing.pairs import pair_up
from tensormatch.pairing.selection import Selection
from tensormatch.report.details import gist
from tensormatch.report.entry import Entry


def infer_map(
    actual: Any,
    expected: Any,
    *,
    check_dtype: bool = True,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> InferredMap:
    """Find from their values how the tensors of ``actual`` were made from those of ``expected``.

    The map says what a converter did, not what it should have done. Read it, and then pass it as
    ``map=`` to check other conversions.

    >>> import numpy as np, tensormatch as tm
    >>> q, k = np.random.default_rng(0).normal(size=(2, 16, 32))
    >>> found = tm.infer_map({"qk": np.concatenate([q, k]).T}, {"q": q, "k": k})
    >>> found.ok
    True
    >>> print(found)
    format = 1
    <BLANKLINE>
    [[rule]]
    actual = "qk"
    expected = ["q", "k"]
    rearrange = "row col -> col row"
    concat = 1
    <BLANKLINE>
    >>> tm.all_equal({"qk": np.concatenate([k, q]).T}, {"q": q, "k": k}, map=found)
    False

    Args:
        actual: The converted tensors: a state dict, any other container, or a loaded file.
        expected: The original tensors.
        check_dtype: If false, a correct cast to another dtype counts as the same values.
        include: Globs of the only keys to account for, on both sides.
        exclude: Globs of keys to leave out, on both sides.

    Returns:
        The map. ``str`` gives its TOML and ``save(path)`` writes that. ``problems`` lists what
        is suspect or not accounted for, and ``ok`` is true if nothing is.
    """
    keywords = {"check_dtype": check_dtype, "include": include, "exclude": exclude}
    return inferred_map(actual, expected, parse(keywords))


def inferred_map(
    actual: Any, expected: Any, options: Options, progress: Progress | None = None
) -> InferredMap:
    """What `infer_map` and the command give."""
    pairing = pair_up(actual, expected, Selection())
    proposal = propose(_views(pairing.actual), _views(pairing.expected), options.selection)
    rules = proposal.map.rules
    problems = [rule.suspect for rule in rules if rule.suspect]
    cleared = proposal.map._replace(rules=tuple(rule._replace(suspect=None) for rule in rules))
    comparison = Comparison(actual, expected, options._replace(map=cleared, close=False))
    measurement = measure(comparison, progress)
    if not measurement.report.ok:
        applied = comparison.pairing.applied
        assert applied is not None
        problems += _problems(measurement.explained().entries, applied, proposal)
    return InferredMap(proposal.map, problems)


def _views(side: Leaves) -> dict[str, View]:
    return {key: leaf for key, leaf in side.items() if isinstance(leaf, View)}


def _problems(entries: list[Entry], applied: Applied, proposal: Proposal) -> Iterator[str]:
    failures = [entry for entry in entries if not entry.ok]
    casts = [entry for entry in failures if entry.problems == ["dtype"] or _is_cast(entry)]
    if casts:
        paths, difference = (
            first_few([entry.path for entry in casts]),
            casts[0].differences["dtype"],
        )
        yield f"{paths}: {difference}; to accept a cast or quantization: {IGNORE_DTYPE}"
    said = {entry.path for entry in casts}
    # The sources of a tensor that has no rule are not worth a line each.
    unruled = [entry.path for entry in failures if entry.status == "unexpected"]
    sources = {source for path in unruled for source in proposal.found_in.get(path, ())}
    said |= {entry.path for entry in failures if entry.status == "missing"} & sources
    for entry in failures:
        if entry.path not in said:
            yield f"{entry.path}: {_reason(entry, applied, proposal)}"


def _is_cast(entry: Entry) -> bool:
    """Whether the types differ, and the values by no more than the narrower type's rounding."""
    return "dtype" in entry.problems and entry.roundings is not None and entry.roundings <= 1


def _reason(entry: Entry, applied: Applied, proposal: Proposal) -> str:
    origins, found_in = applied.origins(entry.path), proposal.found_in.get(entry.path)
    if entry.status == "missing" and entry.path in applied.built:
        return f"actual lacks it, though its rule builds it from {in_short(origins)}"
    if entry.status == "missing":
        return "never used: no rule takes these values of expected"
    if entry.status == "unexpected" and found_in:
        flaw = proposal.flaws.get(entry.path)
        return flaw or f"it holds values of {in_short(found_in)}, but not by any rule"
    if entry.status == "unexpected":
        return "its values were not found in expected"
    if found_in and set(found_in) != set(origins or [entry.path]):
        wanted = in_short([key for key in origins or [entry.path] if key not in found_in])
        held = in_short([key for key in found_in if key not in origins])
        if wanted and held:
            return f"it holds {held}, where the other layers' rule has {wanted}"
    return f"{gist(entry)} (built from {in_short(origins)})" if origins else gist(entry)
