"""`propose`: runs the steps of inference, from two sides' tensors to a map."""

from typing import NamedTuple

from tensormatch.pairing.inference.drafting.folding import fold
from tensormatch.pairing.inference.drafting.majority import Majority
from tensormatch.pairing.inference.drafting.shortening import shortened
from tensormatch.pairing.inference.drafting.stacks import flaw_in
from tensormatch.pairing.inference.drafting.suspects import suspects
from tensormatch.pairing.inference.drafting.writing import write_draft
from tensormatch.pairing.inference.search.copies import Tensors
from tensormatch.pairing.inference.search.duplicates import with_duplicates
from tensormatch.pairing.inference.search.solving import Solver
from tensormatch.pairing.maps.building import Views
from tensormatch.pairing.maps.rules import Map
from tensormatch.pairing.selection import Selection


class Proposal(NamedTuple):
    map: Map
    found_in: dict[str, list[str]]
    """The sources in which each of actual's tensors was found, whether or not a rule says so."""
    flaws: dict[str, str | None]
    """The tensors that no rule can describe, with what looks wrong in each."""


def propose(actual: Views, expected: Views, selection: Selection) -> Proposal:
    """The map that seems to build the selected tensors of ``actual`` from those of ``expected``."""
    sides = ({k: v for k, v in side.items() if selection.selects(k)} for side in (actual, expected))
    tensors = Tensors(*sides)
    solver = Solver(tensors)
    solver.solve()
    groups = (
        each for part in with_duplicates(tensors, solver.solved) for each in fold(tensors, part)
    )
    singles, flaws = [], {}
    for key, copies in groups:
        if draft := write_draft(tensors, key, copies):
            singles.append(draft)
        else:  # It is left for the comparison to find unexplained.
            flaws[key] = flaw_in(tensors, sorted(copies, key=lambda copy: copy.block.origin))
    drafts = list(Majority(tensors, expected, singles).drafts())
    place = {key: number for number, key in enumerate(expected)}
    drafts.sort(key=lambda draft: place[draft.evidence.sources[0]])
    reasons = suspects(tensors, drafts)
    rules = []
    for draft in drafts:
        doubts = (
            reasons[single.evidence] for single in draft.singles if single.evidence in reasons
        )
        rules.append(draft.rule()._replace(suspect=next(doubts, None)))
    found_in = {
        key: list(dict.fromkeys(copy.source.key for copy in copies))
        for key, copies in solver.solved.items()
    }
    return Proposal(Map(tuple(shortened(rules, expected))), found_in, flaws)
