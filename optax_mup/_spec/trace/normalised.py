"""Finds the matrices that the model divides by their own norm, as in `W = g v / ‖v‖`.

A scale on `v` cancels, so whatever should change the layer's size must go on `g`.
"""

import math
from typing import NamedTuple

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.uses import Use, Uses

_KEEPS = ops.MOVES | ops.SUMS | {"stop_gradient", "neg", "abs", "max", "select_n"}


class Normalised(NamedTuple):
    # The layer's output, once the norm and the gain have both been applied.
    node: Node
    gain: Use | None
    # The RMS of the matrix's entries at a gain of 1. It is NaN under a spectral norm, where it
    # depends on the values.
    rms: float


class _Size(NamedTuple):
    """An array's RMS, as `factor × r ** power` where the parameter's is r."""

    factor: float
    power: float


def _times(a: _Size, b: _Size, exponent: float = 1) -> _Size:
    return _Size(a.factor * b.factor**exponent, a.power + b.power * exponent)


class _Sizes(dict[Node, _Size | None]):
    """The size of each node that is asked for, or None if it is no power of the parameter's."""

    def __missing__(self, node: Node) -> _Size | None:
        self[node] = found = self._find(node)
        return found

    def _find(self, node: Node) -> _Size | None:
        if not (node.learned and node.inputs):
            return _Size(abs(node.constant or 1), 0)
        # The singular values, and the largest of them.
        if (node.op, node.result) == ("svd", 0) or node.op == "reduce_max":
            size = self[node.inputs[0]]
            spectral = size and (node.op == "svd" or math.isnan(size.factor))
            return _Size(math.nan, size.power) if size and spectral else None
        # In a sum or a choice, a constant is only a guard against dividing by zero.
        given = [x for x in node.inputs if x.floating and x.constant is None]
        known = ops.DOTS | {"mul", "div", "reduce_sum", "pow", "integer_pow", *ops.POWERS}
        if node.op not in _KEEPS | known:
            return None
        own = [self[x] for x in (given if node.op in _KEEPS else node.inputs)]
        if not (sizes := [x for x in own if x]) or None in own:
            return None
        if node.op in _KEEPS:
            return sizes[0] if len({x.power for x in sizes}) == 1 else None
        if node.op == "reduce_sum":
            return _times(sizes[0], _Size(node.inputs[0].size / node.size, 0))
        if node.op in ops.DOTS or node.op in ("mul", "div"):
            size = _times(sizes[0], sizes[1], -1 if node.op == "div" else 1)
            if ops.is_contraction(node):
                # A sum of squares grows with its terms. Any other sum depends on the values.
                squares = ops.origin(node.inputs[0])[-1] is ops.origin(node.inputs[1])[-1]
                terms = math.prod(node.inputs[0].shape[a] for a in ops.dot_axes(node, 0)[0])
                return _times(size, _Size(terms if squares else math.nan, 0))
            return size
        exponent = ops.POWERS.get(node.op) or node.params.get("y") or node.inputs[-1].constant
        return _times(_Size(1, 0), sizes[0], exponent) if exponent else None


def find_normalised(use: Use, parameter: Node, uses: Uses) -> Normalised | None:
    """`use` is a product of `parameter`."""
    weights = [x for x in use.node.inputs if any(h.path == use.path for h in uses.held.get(x, ()))]
    if len(weights) != 1 or use.held.summed or not parameter.size:
        return None
    sizes, node = _Sizes({parameter: _Size(1, 1)}), use.node
    size = sizes[weights[0]]

    def gains() -> list[Use]:
        return [own for x in sizes for own in uses.by_node(x, "gain") if own.path != use.path]

    # The norm and the gain may also come after the product, as in `(x @ v) * (g / ‖v‖)`.
    while size and (size.power or not gains()) and len(node.users) == 1:
        user = node.users[0]
        other = user.inputs[user.inputs[0] is node] if user.op in ("mul", "div") else None
        if not other or other in uses.active or not other.learned or not (own := sizes[other]):
            break
        if not own.power and size.power:
            break
        node, size = user, _times(size, own, -1 if user.op == "div" else 1)
        sizes[node] = size
    if not size or size.power:
        return None
    return Normalised(node, min(gains(), key=lambda x: x.node.order, default=None), size.factor)
