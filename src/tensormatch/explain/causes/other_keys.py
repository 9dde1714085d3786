"""A tensor that holds the values of another key, as after a wrong cut or a wrong rename."""

from collections.abc import Iterator

from tensormatch.engine.pair import Pair
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.evidence import Check, Evidence, without_pair


def of_another_key(evidence: Evidence) -> Iterator[Claim]:
    """Actual matches another of the expected tensors."""
    if not evidence.has_large_errors:
        return  # Looking would read a sample of every tensor of this shape.
    actual = evidence.stored
    # Limits on sums or slices were set for this key's values, and mean nothing for another's.
    criterion = evidence.criterion.per_value()
    for path, other in evidence.lookalikes():
        cause = guess("misplaced", f"these are the values of expected's {path}", key=path)
        if actual.shape == evidence.shape:
            check = Check(evidence.pair._replace(expected=other), criterion)
            yield Claim(evidence, cause, [check], expected=evidence.sample.of(other), conclusion="")
        else:
            theirs = without_pair(actual, other, criterion)
            check = Check(Pair(actual, other), criterion)
            yield Claim(theirs, cause, [check], actual=theirs.sample.of(actual), conclusion="")
