"""Imposes the port's discrete choices on the reference, wherever rounding could have made them.

A choice that the reference's own scores rule out is not imposed. What follows from it then differs,
and is blamed like any other error.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensormatch.models.matching.lookup import kind_of
from tensormatch.models.matching.precision import FILL
from tensormatch.models.runtimes.torch_calls import tensors_in, to_tensor
from tensormatch.models.runtimes.torch_flow import name_of
from tensormatch.models.traces.trace import Trace, Value

_OFFERS = 64
"""How many of the port's next integer values of the right size are tried as one choice."""


class Choice:
    """One call of top-k, argmax or sort, with the axis of the scores moved last."""

    def __init__(self, func: Any, args: Any, kwargs: Any, indices: Tensor) -> None:
        names = [argument.name for argument in func._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        self.whole, self.indices = args[0], indices
        self.axis = given.get("dim", None if name_of(func) == "argmax" else -1)
        self.ordered = given.get("sorted", True)
        if self.axis is None or not self.whole.ndim:
            self.whole, self.axis = self.whole.flatten(), 0
        kept = indices if indices.ndim == self.whole.ndim else indices.unsqueeze(self.axis)
        self.kept_shape = kept.movedim(self.axis, -1).shape
        self.own = kept.movedim(self.axis, -1).flatten(0, -2) if kept.ndim > 1 else kept[None]
        self.scores = self.whole.movedim(self.axis, -1).reshape(len(self.own), -1).float()

    def excused(self, offered: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
        """The offered indices in the order to use, and the rows in which they score as well."""
        offered = offered.to(self.own).reshape(self.own.shape)
        valid = ((offered >= 0) & (offered < self.scores.shape[1])).all(1)
        valid &= (offered.sort(1).values.diff(dim=1) != 0).all(1)
        offered = offered.where(valid[:, None], self.own)
        best, got = self.scores.gather(1, self.own), self.scores.gather(1, offered)
        sizes = self.scores.abs()
        largest = sizes.where(sizes < FILL, 0).amax(1, True)
        slack = tolerance * largest.maximum(best.abs().amin(1, True).nan_to_num(0, 0))
        in_order = ((got - best).abs() <= slack).all(1)
        ranked = best.sort(1).values - got.sort(1).values
        if self.ordered:  # The port's order does not matter to it, but the reference's may.
            by_score = offered.gather(1, got.argsort(1)).gather(1, best.argsort(1).argsort(1))
            offered = offered.where(in_order[:, None], by_score)
        return offered, valid & (ranked.abs() <= slack).all(1)

    def flipped(self, tolerance: float) -> Tensor:
        """With the last choice of each row replaced by the runner-up, where that scores as well."""
        count = self.own.shape[1]
        if count == self.scores.shape[1]:
            return self.own
        runner_up = self.scores.scatter(1, self.own, -torch.inf).argmax(1, keepdim=True)
        last = self.scores.gather(1, self.own).argmin(1, keepdim=True)
        offered, rows = self.excused(self.own.scatter(1, last, runner_up), tolerance)
        return offered.where(rows[:, None], self.own)

    def result(self, chosen: Tensor, original: Any) -> Any:
        """What the operation returns if it makes this choice."""
        kept = chosen.reshape(self.kept_shape).movedim(-1, self.axis)
        indices = kept.reshape(self.indices.shape)
        if not isinstance(original, tuple):
            return indices
        return self.whole.gather(self.axis, kept).reshape(indices.shape), indices


class Made(NamedTuple):
    chosen: Tensor
    other: Tensor
    """What the port may have chosen in its place, if the port does not show its choice."""


class Repeater:
    """Makes the choices of an earlier run again."""

    def __init__(self, choices: Iterable[Tensor]) -> None:
        self._choices = iter(choices)

    def choose(self, choice: Choice, tolerance: float, between_steps: bool) -> Tensor:
        chosen = next(self._choices, choice.own)
        return chosen if chosen.shape == choice.own.shape else choice.own


class Chooser:
    """Makes the choices of a search."""

    def __init__(self, port: Trace, inputs: Any) -> None:
        self.made: list[Made] = []
        self.imposed = 0
        """In how many rows the port's choice was not the reference's."""
        self.parted: int | None = None
        """The first step, from 1, at which the port has a token that the scores rule out."""
        integers = [value for value in port.values if kind_of(value.view) == "int"]
        self._offers = list(port.choices or integers)
        self._saved = port.values if port.outputs is None else []
        self._text = _generated_text(port, inputs)
        self._tokens = 0

    def choose(self, choice: Choice, tolerance: float, between_steps: bool) -> Tensor:
        tokens = self._token(choice) if between_steps else []
        found = self._best(choice, tokens or self._fitting(choice), tolerance)
        is_unknown = found is None and not between_steps
        found = self._best(choice, self._implied(choice), tolerance) if is_unknown else found
        chosen = choice.own if found is None else found
        if tokens and not self.parted and not torch.equal(chosen[:, 0].cpu(), tokens[0][1]):
            self.parted = self._tokens
        imposed = (chosen != choice.own).any(1, keepdim=True)
        self.imposed += int(imposed.sum())
        other = choice.own.where(imposed, choice.flipped(tolerance)) if is_unknown else chosen
        self.made.append(Made(chosen, other))
        return chosen

    def _token(self, choice: Choice) -> list[tuple[Value | None, Tensor]]:
        """The next column of the port's text."""
        if self._text is None or choice.own.shape != (len(self._text), 1):
            return []
        self._tokens += 1
        if self._tokens == 1 and self._starts_with_a_marker(choice):
            self._text = self._text[:, 1:]
        return [(None, column) for column in self._text.T[self._tokens - 1 : self._tokens]]

    def _starts_with_a_marker(self, choice: Choice) -> bool:
        """A decoder's text starts with a token that was never chosen."""
        assert self._text is not None
        agreeing = (self._text[:, :2].to(choice.own) == choice.own).sum(0)
        return len(agreeing) == 2 and bool(agreeing[1] > agreeing[0])

    def _fitting(self, choice: Choice) -> list[tuple[Value | None, Tensor]]:
        size = choice.own.numel()
        fitting = (value for value in self._offers if value.view.size == size)
        return [(value, to_tensor(value.view)) for value in islice(fitting, _OFFERS)]

    def _implied(self, choice: Choice) -> list[tuple[Value | None, Tensor]]:
        """A mapping may have the scores without the choice that was made from them."""
        shape, count = choice.scores.shape, choice.own.shape[1]
        views = (value.view for value in self._saved if kind_of(value.view) == "float")
        fitting = (v for v in views if v.size == shape.numel() and v.shape[-1:] == shape[1:])
        scores = (to_tensor(view).float().reshape(shape) for view in islice(fitting, _OFFERS))
        return [(None, each.topk(count).indices) for each in scores]

    def _best(
        self, choice: Choice, offers: list[tuple[Value | None, Tensor]], tolerance: float
    ) -> Tensor | None:
        """The earliest offer that the scores excuse in the most rows, if in at least half."""
        best, chosen, taken = (len(choice.own) - 1) // 2, None, None
        for value, offered in offers:
            ordered, rows = choice.excused(offered, tolerance)
            if (count := int(rows.sum())) > best:
                best, chosen, taken = count, ordered.where(rows[:, None], choice.own), value
            if best == len(choice.own):
                break
        if taken is not None:
            self._offers.remove(taken)
        return chosen


def _generated_text(port: Trace, inputs: Any) -> Tensor | None:
    """The port's first output, if that is a batch of tokens, without the prompt."""
    first = next(iter((port.outputs or {}).values()), None)
    if first is None or kind_of(first.value.view) != "int" or not first.value.view.shape:
        return None
    text = to_tensor(first.value.view).long()
    text = text.reshape(-1, text.shape[-1])
    for prompt in tensors_in(inputs).values():
        if prompt.ndim and not prompt.is_floating_point():
            prompt = prompt.cpu().long().reshape(-1, prompt.shape[-1])
            if torch.equal(text[:, : prompt.shape[1]], prompt):
                return text[:, prompt.shape[1] :]
    return text
