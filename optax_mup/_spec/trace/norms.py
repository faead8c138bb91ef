"""Recognises a norm strictly enough to prove how long its output is."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from optax_mup._spec.reading import Axes
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node

_SPREADS = ops.COPIES | {"reshape", "squeeze", "broadcast_in_dim"}
# No norm is written with products or sums that are nested deeper.
_DEEPEST = 5


class Norm(NamedTuple):
    """`gain × y + shift`, where `y` has at most this `rms` along `axes`."""

    axes: Axes
    rms: float
    gain: Node | None
    shift: Node | None = None


class _Statistic(NamedTuple):
    """`factor × (Σx²) ** power`, but for an epsilon that only makes the sum larger."""

    x: Node
    axes: Axes
    centred: bool
    factor: float = 1.0
    power: float = 1.0

    def raised(self, power: float) -> "_Statistic":
        return self._replace(factor=self.factor**power, power=self.power * power)


def scaled(node: Node) -> tuple[Node, float] | None:
    """Like `ops.constant_factor`, but with the constant as it is, even in a mean or a dropout."""
    if node.op == "neg":
        return node.inputs[0], -1.0
    if not (found := ops.constant_factor(node)):
        return None
    constant = next(x.constant for x in reversed(node.inputs) if x.constant is not None)
    return found[0], constant if node.op == "mul" else 1 / constant


def _bare(node: Node, kinds: set[str] = ops.COPIES) -> Node:
    while node.op in kinds:
        node = node.inputs[0]
    return node


def _power(node: Node) -> float | None:
    if node.op == "mul":
        return 2 if _bare(node.inputs[0]) is _bare(node.inputs[1]) else None
    if node.op == "pow":
        return node.inputs[1].constant
    return node.params["y"] if node.op == "integer_pow" else ops.POWERS.get(node.op)


def _mean_of(node: Node) -> Node | None:
    found = scaled(_bare(node, _SPREADS))
    total = _bare(found[0], _SPREADS) if found else node
    if not found or total.op != "reduce_sum":
        return None
    is_mean = math.isclose(found[1] * total.inputs[0].size, total.size, rel_tol=0.01)
    return _bare(total.inputs[0]) if is_mean else None


def _centred(node: Node) -> tuple[Node, bool]:
    """The activation, and whether this is it less its mean."""
    node = _bare(node)
    # Flax's RMS norm is its layer norm with a mean of 0.
    if node.op == "sub" and node.inputs[1].constant == 0:
        return _centred(node.inputs[0])
    if node.op == "sub" and _mean_of(node.inputs[1]) is (x := _bare(node.inputs[0])):
        return _centred(x)[0], True
    return node, False


def _statistic(node: Node) -> _Statistic | None:
    node = _bare(node, _SPREADS)
    if node.op == "reduce_sum":
        square = _bare(node.inputs[0])
        if _power(square) != 2:
            return None
        x, centred = _centred(_bare(square.inputs[0], ops.COPIES | {"abs"}))
        return _Statistic(x, tuple(node.params["axes"]), centred)
    if not (varying := [x for x in node.inputs if x.floating and x.constant is None]):
        return None
    # Only these lead on, so the search never wanders through the model.
    power, others = _power(node), [x.constant for x in node.inputs if x not in varying]
    simple = len(varying) == 1 and node.op in ("add", "max", "mul", "div", "select_n")
    variance = node.op == "sub" and _power(_bare(node.inputs[1], _SPREADS)) == 2
    if not (power or simple or variance) or not (found := _statistic(varying[0])):
        return None
    if power:
        return found.raised(power)
    if variance:
        mean = _mean_of(_bare(node.inputs[1], _SPREADS).inputs[0])
        return found._replace(centred=True) if mean is found.x and found.power == 1 else None
    if scaled(node) or (node.op == "div" and node.inputs[0].constant):
        factor = scaled(node)
        found = found if factor else found.raised(-1)
        return found._replace(factor=found.factor * abs(factor[1] if factor else others[0] or 0))
    guards = node.op in ("add", "max") and others[0] is not None and others[0] >= 0
    # `jnp.var` gives NaN where it has no entries.
    chosen = node.op == "select_n" and all(x is not None and math.isnan(x) for x in others[1:])
    return found if chosen or (guards and found.power > 0) else None


def _factors(
    node: Node, whole: Callable[[Node], bool], power: int = 1, depth: int = 0
) -> Iterator[tuple[Node, int]]:
    """A product's factors but for their signs, each with the power 1 or −1."""
    node = _bare(node)
    if node.op not in ("mul", "div", "neg") or depth == _DEEPEST or whole(node):
        yield node, power
        return
    for side, x in enumerate(node.inputs):
        yield from _factors(x, whole, -power if node.op == "div" and side else power, depth + 1)


def _product(
    node: Node, is_parameter: Callable[[Node], bool], less_mean: Node | None = None
) -> Norm | None:
    """Reads `x × statistic × gain` in any order. `less_mean` is a further term, with x's mean."""

    def is_whole(x: Node) -> bool:
        return is_parameter(x) or _statistic(x) is not None

    for root, power in _factors(node, is_whole):
        if not (found := _statistic(root)) or found.power * power != -0.5:
            continue

        def is_input(x: Node, found: _Statistic = found) -> bool:
            return _centred(x)[0] is found.x

        parts = list(_factors(node, lambda x: is_whole(x) or is_input(x)))
        inputs = [x for x, own in parts if own == 1 and is_input(x)]
        gains = [x for x, own in parts if own == 1 and x not in inputs and is_parameter(x)]
        constants = [abs(x.constant) ** own for x, own in parts if x.constant]
        if len(inputs) != 1 or len(gains) > 1 or len(parts) != 2 + len(gains) + len(constants):
            continue
        if less_mean:
            second = _factors(less_mean, lambda x: is_whole(x) or _mean_of(x) is not None)
            if {_mean_of(x) or x for x, _ in second} != {x for x, _ in parts}:
                continue
        # Dividing by the spread does not bound an input whose mean stays in it.
        if found.centred and not (less_mean or _centred(inputs[0])[1]):
            continue
        count = math.prod(found.x.shape[axis] for axis in found.axes)
        rms = math.prod(constants) * found.factor**power / math.sqrt(count)
        return Norm(found.axes, rms, gains[0] if gains else None)
    return None


def find_norm(node: Node, is_parameter: Callable[[Node], bool]) -> Norm | None:
    """The norm that ends in this node, if there is one."""
    if node.op != "add":
        return _product(node, is_parameter)
    # Keras computes `x × a + (−mean × a + shift)`, where `a` is the gain over the spread.
    first, rest, shift = node.inputs[0], _bare(node.inputs[1]), None
    if rest.op == "add" and is_parameter(rest.inputs[1]):
        rest, shift = _bare(rest.inputs[0]), rest.inputs[1]
    negated = rest.op == "mul" and _bare(rest.inputs[0]).op == "neg"
    found = _product(first, is_parameter, rest) if negated else None
    return found and found._replace(shift=shift)
