"""Restates the nodes that mean something else in an early opset than the same nodes do now.

Most revisions of an operator add types, or move an attribute to an input, which shows in the node.
"""

from typing import Any

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_BEFORE: dict[str, tuple[int, dict[str, Any]]] = {
    **{kind: (13, {"axis": 1}) for kind in _SOFTMAXES},
    "DFT": (20, {"axis": 1}),
    "Resize": (11, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
    "RoiAlign": (16, {"coordinate_transformation_mode": "output_half_pixel"}),
}
"""The opset that changed each operator, and the attributes that a node implied until then."""
_STANDARD = ("", "ai.onnx")


class Axes(str):
    """The axes over which a softmax works, in words. Either side's shape may show two to agree."""

    first: int
    takes_later: bool
    sizes: list[int]
    """The input's shape, with 0 for a size that varies. It is empty if the file omits it."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Axes) and (self.sizes or other.sizes):
            both = zip(self.sizes or other.sizes, other.sizes or self.sizes, strict=False)
            sizes = [one if one == another else 0 for one, another in both]
            return self._among(sizes) == other._among(sizes)
        return super().__eq__(other)

    __hash__ = str.__hash__

    def _among(self, sizes: list[int]) -> list[int]:
        axes = range(len(sizes))[self.first :][: None if self.takes_later else 1]
        return [axis for axis in axes if sizes[axis] != 1]


class Opset:
    """The version of the standard operators that a model imports."""

    def __init__(self, model: Any) -> None:
        versions = (each.version for each in model.opset_import if each.domain in _STANDARD)
        self.version: int = max(versions, default=1)
        values = (*model.graph.value_info, *model.graph.input, *model.graph.output)
        self._dims = {each.name: each.type.tensor_type.shape.dim for each in values}
        self._varies = any(0 in _sizes(self._dims[each.name]) for each in model.graph.input)

    def restated(self, node: Any, defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """All of a node's attributes, from its ``own`` and the latest opset's ``defaults``."""
        if node.domain not in _STANDARD or node.op_type not in _BEFORE:
            return defaults | own
        changed, implied = _BEFORE[node.op_type]
        is_early = self.version < changed
        attributes = defaults | (implied if is_early else {}) | own
        if node.op_type in _SOFTMAXES and type(axis := attributes.get("axis")) is int:
            attributes["axis"] = self._axes(node, axis, is_early and axis != -1)
        return attributes

    def _axes(self, node: Any, first: int, takes_later: bool) -> Axes:
        """An early softmax flattens its axis and all later ones into one."""
        axes = Axes(f"all axes from {first}" if takes_later else f"axis {first}")
        dims: Any = next(filter(None, map(self._dims.get, (*node.input, *node.output))), ())
        sizes = _sizes(dims)
        # A note without a size that varies may be left from before the inputs were made to vary.
        is_stale = self._varies and 0 not in sizes
        axes.first, axes.takes_later = first, takes_later
        axes.sizes = [0] * len(sizes) if is_stale else sizes
        return axes


def _sizes(dims: Any) -> list[int]:
    return [each.dim_value for each in dims]
