"""Pairs an ONNX model's constants with the parameters that the graph says they stand for."""

import re
from collections.abc import Iterator

import numpy as np

from tensormatch.core.paths import parent_of
from tensormatch.formats.onnx.weights import Constant, Use
from tensormatch.pairing.conventions.aligned import Aligned
from tensormatch.pairing.conventions.onnx.batch_norms import fold_batch_norms
from tensormatch.pairing.conventions.onnx.calls import by_order_of_calls
from tensormatch.pairing.maps.building import Views
from tensormatch.pairing.maps.keys import literal
from tensormatch.pairing.maps.rules import Rule, Source, Take, consecutive

_TRANSPOSE = "inputs outputs -> outputs inputs"
_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)\.weight")
"""The weights of GPT-2's Conv1D, which are (inputs, outputs). Other models' Linears share them."""
_PROJECTIONS = (
    ("self.query", "self.key", "self.value"),
    ("query", "key", "value"),
    ("attention.query", "attention.key", "attention.value"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_lin", "k_lin", "v_lin"),
    ("c_attn",),
    ("qkv",),
)
"""What models call the projections that a fused attention joins, below their attention module."""
_PARTS = {2: ("q", "kv"), 3: ("q", "k", "v")}
"""How `nn.MultiheadAttention` cuts its projection if its inputs differ, by the parts' number."""


def align(stored: Views, original: Views, *, both_are_onnx: bool) -> Aligned:
    """The file's weights under the keys of ``original``, and in its orientation."""
    aligned = Aligned(stored, original)
    _Export(aligned, _kept_orientation(aligned, both_are_onnx)).run()
    calls = by_order_of_calls(aligned)
    aligned.rebuild_stored(
        [Rule(literal(calls[key]), (Source(literal(key), rearrange=_TRANSPOSE),)) for key in calls],
        "without a name, transposed and named in the order of a decoder's calls",
    )
    fold_batch_norms(aligned, _convolutions(stored))
    _excuse_operands(aligned, both_are_onnx)
    return aligned


def _excuse_operands(aligned: Aligned, both_are_onnx: bool) -> None:
    """Another graph must have the same operands, unless only this one was quantized."""
    if any(view.is_of_quantizer for view in _constants(aligned.original).values()):
        return
    for key, view in _constants(aligned.stored).items():
        is_scale = view.is_of_quantizer and key.endswith("_scale")
        if is_scale and not np.all(((scale := view.values()) > 0) & np.isfinite(scale)):
            aligned.remark_once("scale", f"{key} is not a positive number, as a scale must be")
        elif view.is_of_quantizer or (view.is_operand and not both_are_onnx):
            aligned.dispensable[key] = "operand in the ONNX graph"


def _constants(views: Views) -> dict[str, Constant]:
    return {key: view for key, view in views.items() if isinstance(view, Constant)}


def _convolutions(stored: Views) -> list[str]:
    """The paths of the modules that the graph's convolutions were traced in, in running order."""
    places = {
        view.uses[0].key if view.uses else key: view.convolution
        for key, view in _constants(stored).items()
        if view.convolution is not None
    }
    return [key.removesuffix(".weight") for key in sorted(places, key=places.__getitem__)]


def _kept_orientation(aligned: Aligned, both_are_onnx: bool) -> set[str]:
    """The weights of a graph that was built by hand, which the original holds in the same way.

    A square one is `nn.Linear`'s, unless the original is a graph too or the shape of some other
    weight shows that it need not be.
    """
    shapes = {
        key: view.shape
        for key, view in _constants(aligned.stored).items()
        if key in aligned.original and any(use.presumed for use in view.uses)
    }
    alike = {key for key in shapes if shapes[key] == aligned.original[key].shape}
    is_shown = both_are_onnx or any(shapes[key] != shapes[key][::-1] for key in alike)
    return alike if is_shown else set()


class _Export:
    """One pass over the file's constants."""

    def __init__(self, aligned: Aligned, kept: set[str]) -> None:
        self.aligned, self.original, self.kept = aligned, aligned.original, kept
        # These layers have more outputs than inputs, so their shapes tell Conv1D (inputs, outputs)
        # from Linear (outputs, inputs). The model's square weights are of the same kind.
        widening = ("c_attn.weight", "c_fc.weight")
        shapes = [view.shape for key, view in self.original.items() if key.endswith(widening)]
        self.has_conv1d = bool(shapes) and all(shape[:1] < shape[1:] for shape in shapes)

    def run(self) -> None:
        stored = self.aligned.stored
        uses = {key: view.uses for key, view in _constants(stored).items()}
        claims: dict[str, list[tuple[str, Use]]] = {}
        for key, own in uses.items():
            for use in own:
                if use.fused:
                    self._unfuse(key, use)
                else:
                    claims.setdefault(self._respelled(use.key), []).append((key, use))
        chosen: dict[str, dict[str, Use]] = {}
        for target, claimants in claims.items():
            for key, use in self._settled(target, claimants):
                if use.key == key or use.key not in stored:
                    chosen.setdefault(key, {})[use.key] = use
        for key, own_uses in chosen.items():
            if key in stored:
                self._rename(key, list(own_uses.values()))

    def _respelled(self, key: str) -> str:
        """`nn.MultiheadAttention` holds its input projection itself, not in a child."""
        module, _, role = key.rpartition(".")
        packed = f"{module}.in_proj_{role}"
        return packed if packed in self.original else key

    def _settled(self, target: str, claimants: list[tuple[str, Use]]) -> Iterator[tuple[str, Use]]:
        """Each constant with the key that it gets. Two that claim one key get none."""
        claimants = list(dict(sorted(claimants, key=lambda claim: claim[1].turn)).items())
        module = parent_of(target)
        separate = [f"{module}.{letter}_proj_weight" for letter in "qkv"]
        keys = []
        if len(claimants) == 1:
            keys = [target]
        elif len(claimants) == 3 and target.endswith("weight") and separate[0] in self.original:
            keys = separate
        elif len(claimants) in _PARTS and ".in_proj_" in target and target in self.original:
            keys = self._cut_original(target, _PARTS[len(claimants)])
        for (key, use), new in zip(claimants, keys, strict=False):
            yield key, use._replace(key=new)

    def _cut_original(self, key: str, parts: tuple[str, ...]) -> list[str]:
        shape = self.original[key].shape
        if not shape or shape[0] % 3 or key in self.aligned.stored:
            return []
        takes = consecutive(0, (len(part) * shape[0] // 3 for part in parts))
        rules = [
            Rule(literal(f"{key}.{part}"), (Source(literal(key), take),))
            for part, take in zip(parts, takes, strict=True)
        ]
        return self.aligned.rebuild_original(rules, "cut into its query, key and value parts")

    def _rename(self, key: str, uses: list[Use]) -> None:
        borrowed = [use for use in uses if use.borrowed and use.key in self.original]
        own = [use for use in uses if not use.borrowed]
        if key in self.original and not isinstance(self.original[key], Constant):
            own = [use for use in own if use.key == key]  # Both sides use the graph's names.
        # A module's second call is traced as `name_1`, which is no parameter's name.
        certain = [use for use in own if not use.tentative]
        own = [use for use in own if use.key in self.original] or certain[:1]
        if not (own or borrowed):
            return
        rules = [self._rule(key, use) for use in [*(own or [Use(key)]), *borrowed]]
        self.aligned.rebuild_stored(rules)
        changes = self.aligned.changes
        changes["named after the ONNX node that uses it"] += sum(use.key != key for use in own)
        transposed = sum(map(self._is_transposed, own))
        changes["transposed, as ONNX stores a MatMul's weight"] += transposed
        changes["stored in ONNX once with an equal one"] += len(borrowed)

    def _is_transposed(self, use: Use) -> bool:
        is_conv1d = self.has_conv1d and _CONV1D.fullmatch(use.key)
        return use.transposed and not (is_conv1d or (use.presumed and use.key in self.kept))

    def _rule(self, key: str, use: Use, take: Take | None = None) -> Rule:
        pattern = _TRANSPOSE if self._is_transposed(use) else None
        return Rule(literal(use.key), (Source(literal(key), take, rearrange=pattern),))

    def _unfuse(self, key: str, use: Use) -> None:
        """Cut a fused attention's weight or bias into the projections that the original has."""
        stored = self.aligned.stored
        if key not in stored or key in self.original or not (targets := self._projections(use.key)):
            return
        uses = [use._replace(key=target) for target in targets]
        shape, rank = stored[key].shape, 2 if use.transposed else 1
        if {len(shape), *(len(self.original[target].shape) for target in targets)} != {rank}:
            return
        lengths = [self.original[u.key].shape[0 if self._is_transposed(u) else -1] for u in uses]
        if sum(lengths) == shape[-1] and stored.keys().isdisjoint(targets):
            takes = consecutive(rank - 1, lengths)
            rules = [self._rule(key, each, take) for each, take in zip(uses, takes, strict=True)]
            self.aligned.rebuild_stored(rules, "cut out of ONNX Runtime's fused attention")

    def _projections(self, output_key: str) -> list[str]:
        """The keys of the input projections in the nearest module around an output projection."""
        *modules, role = output_key.split(".")
        for depth in reversed(range(len(modules))):
            for names in _PROJECTIONS:
                keys = [".".join([*modules[:depth], name, role]) for name in names]
                if all(key in self.original for key in keys):
                    return keys
        return []
