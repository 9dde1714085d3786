"""Experiments on a kernel that has failed. Each clue states only what one of them showed."""

from collections import Counter

from tensormatch.kernels.clues import memory, precision, reach, reruns, sizes, variations
from tensormatch.kernels.trials import Evidence, Harness, Trial
from tensormatch.report.kernels import Clue


def investigate(harness: Harness, survey: list[Trial], telling: Evidence) -> list[Clue]:
    """The clues, most telling first, from the ``survey`` of cases and the one that is explained."""
    trial = telling.trial
    writes = list(memory.writes(survey))
    repeats = reruns.repeat(harness, survey, telling)
    if repeats.clue is not None:
        return [repeats.clue, *writes]  # Any other contrast between runs could be chance.
    rules = sizes.rules(harness, survey, trial)
    found = [
        *variations.layouts(survey),
        *variations.weights(harness, survey),
        *writes,
        *memory.reads(harness, telling, repeats.steady),
        *variations.gradients(trial),
        *(rule.clue for rule in rules if rule.strong),
        *variations.values(harness, survey),
        *variations.redrawn(survey),
        *precision.clues(harness, telling),
        *(reach.clues(harness, telling) if repeats.steady else ()),
        *(rule.clue for rule in rules if not rule.strong),
    ]
    return _varied(found)


def _varied(clues: list[Clue]) -> list[Clue]:
    """The first clue of each kind, then the second of each, since those mostly say the same."""
    seen: Counter[str] = Counter()
    ranked = []
    for clue in clues:
        ranked.append((seen[clue.kind], clue))
        seen[clue.kind] += 1
    return [clue for _, clue in sorted(ranked, key=lambda pair: pair[0])]
