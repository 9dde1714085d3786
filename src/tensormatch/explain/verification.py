"""The one test that every verified cause passes: on the sample first, then on the whole tensor."""

from dataclasses import replace

import numpy as np

from tensormatch.engine.criterion import Criterion
from tensormatch.explain.claims import EVIDENCE_BITS, Claim, hint
from tensormatch.explain.evidence import Check
from tensormatch.explain.residuals import Residuals
from tensormatch.explain.sample import distinct, tolerances
from tensormatch.report.findings import Cause
from tensormatch.report.words import number


def verify(claim: Claim) -> Cause | None:
    """The claim's cause as verified, as a hint if it only helps, or ``None`` if it does not."""
    residuals = Residuals(claim)
    if not _helps(residuals):
        return None
    cause = replace(claim.cause, error_left=float(f"{residuals.rel_l2:.3g}"))
    if missed := _still_missing(residuals):
        caveat = _worth_of_a_near_miss(residuals, missed)
    elif claim.needed and (bits := residuals.bits()) < claim.needed:
        caveat = "so few values could fit by chance" if bits > 3 else None
    elif claim.fitted and (residuals.shrinkage < 4 or _may_be_drift(claim)):
        caveat = None
    elif not (caveat := _doubt(residuals)):
        cause = _on_the_whole(residuals, cause)
        return cause if cause.verified or claim.worth_a_hint else None
    return hint(cause, caveat) if caveat and claim.worth_a_hint else None


def _helps(residuals: Residuals) -> bool:
    if not np.count_nonzero(residuals.bad):
        return False
    if residuals.claim.needed and residuals.shrinkage < 2:
        return False
    return residuals.explain_mismatches()


def _still_missing(residuals: Residuals) -> int:
    """How many of the sample's values miss the criterion, or zero if it allows that many."""
    sample, criterion = residuals.sample, residuals.claim.criterion
    rtol, atol = tolerances(criterion, residuals.claim.evidence.one_rounding)
    limits = rtol * residuals.magnitude + atol + residuals.extra_atol
    missed = int(np.count_nonzero(residuals.after > limits))
    allowed = 2 * criterion.outliers * sample.size + 3 if criterion.outliers else 0
    return missed if missed > allowed else 0


def _worth_of_a_near_miss(residuals: Residuals, missed: int) -> str | None:
    """The caveat of a claim that leaves mismatches, if it removes enough to be a hint."""
    sample = residuals.sample
    lost = np.count_nonzero(residuals.after == np.inf) / sample.size
    if residuals.shrinkage < 3 or max(residuals.rel_l2, lost) > 0.35:
        return None
    if residuals.bits() < max(residuals.claim.needed, EVIDENCE_BITS):
        return None
    values = f"{missed:,} of {sample.size:,}{'' if sample.whole else ' sampled'} values"
    return f"undone, {values} still miss (relative L2 {number(residuals.rel_l2)})"


def _may_be_drift(claim: Claim) -> bool:
    """Whether only a few values miss, and barely.

    The rounding errors of a long sum look like that, and all have one sign, as a factor's do.
    """
    evidence = claim.evidence
    sample, statistics = evidence.sample, evidence.statistics
    if evidence.cropped:  # Its mismatches chose the box, so they are bound to look alike.
        enough = 2048
    elif claim.fitted == 1:
        enough = 0
    else:
        enough = 16 if 3 * statistics.mismatched > statistics.count else 256
    if not evidence.rounding or statistics.mismatched >= enough * claim.fitted:
        return False
    allowed = 2 * evidence.rounding * sample.magnitude
    if evidence.criterion.allowance is None:
        allowed = np.maximum(allowed, sample.limit)
    else:  # A baseline's limits on single values are far above its noise.
        allowed = np.maximum(2 * allowed, sample.limit / 4)
    return bool(2 * np.count_nonzero(sample.error > 4 * allowed) < np.count_nonzero(sample.bad))


def _doubt(residuals: Residuals) -> str | None:
    """Why a claim does not explain the sample's values, though it brings them within the limit."""
    claim = residuals.claim
    if claim.fitted and residuals.rel_l2 > 0.9:
        return "rounding left too little of the values to confirm it"
    # A factor and an offset together can take any two values to any others.
    too_few = claim.fitted == 2 and distinct(residuals.expected, 3) < 3
    if claim.needed and (too_few or not residuals.beat_a_constant()):
        return "the values vary too little to tell that from other faults"
    nonzero, size = np.count_nonzero(residuals.expected), residuals.sample.size
    if claim.needed and 0 < claim.evidence.statistics.mismatched < 8 and nonzero < min(4, size / 4):
        return "many faults would do that to so few values among zeros"
    if claim.cause.parameters.get("factor", -1) != -1 and residuals.map_one_size():
        return "but a clamp or a curve would do the same, as the nonzero values all have one size"
    if claim.line and residuals.slope.shows_a_curve():
        return "but actual rises with expected at another rate, so the fault may be a curve"
    if claim.line and residuals.slope.could_hide_a_curve(claim.line):
        return "the values vary too little to tell that from a curve or a fill"
    if not residuals.explain_the_rest():
        return "but the values within the tolerance are about as far off, for their size"
    if not residuals.are_noise():
        return "but what that leaves does not look like noise, so the fault may be another"
    return None


def _on_the_whole(residuals: Residuals, cause: Cause) -> Cause:
    """``cause``, which explains the sample, as verified or as a hint."""
    claim = residuals.claim
    evidence, criterion = claim.evidence, claim.criterion
    checks = [part if isinstance(part, Check) else Check(part, criterion) for part in claim.checks]
    exact = residuals.exact and (residuals.sample.whole or criterion.bitwise)
    passed = None
    if residuals.exact and not (claim.rounding or claim.conclusion or criterion.bitwise):
        # Equality is the quicker scan, and settles both questions.
        equal = Criterion(equal_nan=criterion.equal_nan)
        passed = exact = bool(evidence.passes(Check(check.pair, equal) for check in checks))
    passed = passed or evidence.passes(checks)
    if passed is None:
        return hint(cause, "true of a sample, but the whole was not checked")
    if not passed:
        return hint(cause, "true of a sample, but not of every value")
    if claim.caveat:
        return hint(cause, claim.caveat)
    conclusion = _how_well(cause, exact) if claim.conclusion is None else claim.conclusion
    if evidence.above_noise:
        conclusion = "that accounts for the gross errors, but not for the small ones"
    return replace(cause, verified=True, text="; ".join(filter(None, [cause.text, conclusion])))


def _how_well(cause: Cause, exact: bool) -> str:
    matches = f"{cause.fix or 'undone, it'} matches"
    if exact:
        return f"{matches} exactly"
    return f"{matches} (relative L2 {number(cause.error_left, 2)})" if cause.error_left else matches
