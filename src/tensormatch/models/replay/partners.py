"""Pairs the modules of two PyTorch models: by their weights, then by names, then by roles."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from torch import Tensor, nn

from tensormatch.backends import view_of
from tensormatch.core.dtypes import DType
from tensormatch.core.grouping import grouped
from tensormatch.core.paths import last_key, parent_of, path_pattern
from tensormatch.engine.fingerprints import fingerprint, is_readable
from tensormatch.models.runtimes.torch_calls import is_computable, is_dense, modules_of
from tensormatch.models.traces.keys import encloses, lineage

Partners = dict[str, str]
"""For each paired module of the reference, the path of the port's."""

_MODULUS = 2**64


class Weights:
    """The weights of one model, each with its fingerprint in a type that both models can hold."""

    def __init__(self, root: nn.Module, dtype: DType) -> None:
        self.root, self.modules, self.dtype = root, modules_of(root), dtype
        self._known: dict[Tensor, int] = {}

    def fingerprint(self, tensor: Tensor) -> int:
        if tensor not in self._known:
            view = view_of(tensor) if is_dense(tensor) and is_computable(tensor.dtype) else None
            self._known[tensor] = fingerprint(view, self.dtype) if view and is_readable(view) else 0
        return self._known[tensor]

    @cached_property
    def totals(self) -> dict[str, int]:
        """The sum under each module, which survives renaming, transposing and fusing."""
        return {
            path: sum(map(self.fingerprint, module.parameters())) % _MODULUS
            for path, module in self.modules.items()
        }


def by_weights(
    port: Weights, reference: Weights, port_order: Sequence[str], order: Sequence[str]
) -> Partners:
    """The orders list the modules that ran. They break ties, as between untrained norms."""
    offered = _by_total(port, port_order)
    partners: Partners = {}
    for key, paths in _by_total(reference, order).items():
        others = offered.get(key, [])
        if set(paths) == set(others) or len(paths) != len(others):
            partners |= {path: path for path in paths if path in others}
        else:
            partners |= dict(zip(paths, others, strict=True))
    return partners


def _by_total(weights: Weights, order: Sequence[str]) -> dict[tuple[int, bool], list[str]]:
    """A module that wraps one other has its total. Only the innermost and outermost are listed."""
    groups = grouped(
        (path for path in order if path and weights.totals[path]), weights.totals.__getitem__
    )
    found: dict[tuple[int, bool], list[str]] = defaultdict(list)
    for total, paths in groups.items():
        members = set(paths)
        wrappers = members.intersection(outer for path in paths for outer in lineage(path)[:-1])
        for path in paths:
            if path not in wrappers or wrappers.isdisjoint(lineage(path)[:-1]):
                found[total, path in wrappers].append(path)
    return found


def completed(partners: Partners, names: Mapping[str, str], order: Sequence[str]) -> Partners:
    """``partners`` with the modules that names and roles add.

    ``names`` has the port's modules that ran, in running order, by their paths after renaming.
    """
    partners = {"": "", **partners}
    _add_by_name(partners, names, order)
    _add_by_role(partners, names.values(), order)
    return partners


def _add_by_name(partners: Partners, names: Mapping[str, str], order: Sequence[str]) -> None:
    """Names count under paired parents, unless weights have shown that they mean other things."""
    renamed = {path: name for name, path in names.items()}
    misleading = {
        parent_of(path)
        for path, other in partners.items()
        if last_key(path).isdecimal() and last_key(path) != last_key(renamed.get(other, other))
    }
    taken = set(partners.values())
    for path in order:
        if path in partners or parent_of(path) in misleading:
            continue
        above = next(outer for outer in reversed(lineage(path)[:-1]) if outer in partners)
        below = path.removeprefix(f"{above}.") if above else path
        start = renamed.get(partners[above], partners[above])
        other = names.get(f"{start}.{below}" if start else below, names.get(path))
        if other is not None and other not in taken and _fits(path, other, partners):
            partners[path] = other
            taken.add(other)


def _add_by_role(partners: Partners, port_order: Collection[str], order: Sequence[str]) -> None:
    """A module whose weights changed pairs as the like modules of the other layers do."""
    offered, taken = grouped(port_order, _series), set(partners.values())
    for paths in grouped(order, _series).values():
        known = {place: partners[path] for place, path in enumerate(paths) if path in partners}
        for others in _alike(known, offered, len(paths)):
            for path, other in zip(paths, others, strict=True):
                if path not in partners and other not in taken and _fits(path, other, partners):
                    partners[path] = other
                    taken.add(other)


def _alike(
    known: Mapping[int, str], offered: Mapping[str, list[str]], count: int
) -> list[list[str]]:
    """The port's series of modules that has each known partner at the same place, if one does."""
    roles = {_series(other) for other in known.values()}
    series = [offered[role] for role in roles if len(offered.get(role, ())) == count]
    return [paths for paths in series if all(paths[at] == other for at, other in known.items())]


def _fits(path: str, other: str, partners: Partners) -> bool:
    """Whether every paired module around ``path`` has its partner around ``other``."""
    return all(encloses(partners[outer], other) for outer in lineage(path) if outer in partners)


def _series(path: str) -> str:
    """The role, but with the module's own name whole: w1 and w2 are different things."""
    name = path_pattern(last_key(path)) if _is_layer(path) else last_key(path)
    return f"{path_pattern(parent_of(path))}.{name}"


def _is_layer(path: str) -> bool:
    return last_key(path).isdecimal() and not any(map(str.isdecimal, parent_of(path).split(".")))
