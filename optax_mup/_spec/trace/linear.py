"""Follows an activation for as long as it is only moved, summed, masked, capped or scaled."""

import math
from collections.abc import Callable, Container

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node

_PASSES = ops.MOVES | ops.JOINS | ops.SUMS | {"neg", "gather"}


def soft_cap(node: Node) -> bool:
    """Whether this is the `tanh` of `c × tanh(x / c)`, which leaves a small x as it is."""
    if node.op != "tanh":
        return False
    first, last = node.inputs[0], node
    while first.op in ops.MOVES:
        first = first.inputs[0]
    while len(last.users) == 1 and (last is node or last.op in ops.MOVES):
        last = last.users[0]
    before, after = ops.constant_factor(first), ops.constant_factor(last)
    return bool(before and after and math.isclose(before[1] * after[1], 1, rel_tol=0.02))


def is_linear(node: Node, operand: Node, active: Container[Node]) -> bool:
    others = [x for x in node.inputs if x is not operand]
    if node.op == "div" or ops.is_multiplication(node):
        fixed = bool(others) and not (others[0].learned and others[0] in active)
        return fixed and (node.op != "div" or node.inputs[0] is operand)
    # A bound of 0 is a ReLU, and any other only guards against overflow.
    capped = node.op in ("max", "min", "clamp") and all(x.constant for x in others)
    return node.op in _PASSES or capped or soft_cap(node)


def follow(start: Node, passes: Callable[[Node, Node], bool]) -> dict[Node, float]:
    """The nodes that `passes(node, operand)` leads to, each with the constants on the way."""
    found, waiting = {start: 1.0}, [start]
    while waiting:
        node = waiting.pop()
        for user in node.users:
            if user not in found and passes(user, node):
                scaled = ops.constant_factor(user)
                found[user] = found[node] * (scaled[1] if scaled else 1)
                waiting.append(user)
    return found
