"""Finds attention: a product of two activations, whose softmax or sigmoid weighs a third."""

import math
from typing import NamedTuple

from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.graph import Node, ancestors
from optax_mup._spec.trace.linear import follow, is_linear
from optax_mup._spec.trace.uses import Uses


class Attention(NamedTuple):
    query: Node
    key: Node
    value: Node
    head_size: int
    # The logits after the last constant on them, and the product of those constants.
    logits: Node
    multiplier: float
    # All that lies between the product and the softmax.
    way: frozenset[Node]


def paired(node: Node, uses: Uses) -> list[Node]:
    """The two activations whose inner product this is, as a dot or as `sum(a * b)`."""
    product = ops.origin(node.inputs[0])[-1] if node.op == "reduce_sum" else node
    written = product is not node and ops.is_multiplication(product)
    if not (written or ops.is_contraction(node)) or uses.by_node(node) or not node.learned:
        return []
    pair = product.inputs[:2]
    # A sum of squares belongs to a norm, and a masked sum to a mean.
    plain = not written or (pair[0] is not pair[1] and all(x.learned for x in pair))
    return pair if plain and uses.active.issuperset(pair) else []


def _key_side(dot: Node, way: dict[Node, float], exp: Node) -> int:
    """The softmax sums over the keys. With a single key, either side can take the factor."""
    if dot.op not in ops.DOTS:
        return 1
    seen = {dot: views.whole(dot.shape)}
    for node in sorted(way, key=lambda x: x.order):
        for side, x in enumerate(node.inputs):
            if x in seen:
                seen[node] = views.moved(seen[x], node, side)
    sums = [x for node in (exp, *exp.users) for x in node.users if x.op == "reduce_sum"]
    view = seen.get(exp.inputs[0])
    summed = view.axes(sums[0].params["axes"]) if view and sums else set()
    _, batch, free = ops.dot_axes(dot, 0)
    return 0 if summed and max(summed) < len(batch) + len(free) else 1


def _weighed(weights: dict[Node, float], uses: Uses) -> Node | None:
    """The activation that these weights sum up."""
    for user in (user for node in weights for user in node.users if user not in weights):
        sums = follow(user, lambda x, _: x.op in ops.MOVES) if ops.is_multiplication(user) else ()
        written = any(y.op in ("reduce_sum", "scatter-add") for x in sums for y in x.users)
        if (written or ops.is_contraction(user)) and not uses.by_node(user):
            return next((x for x in user.inputs[:2] if x not in weights and x in uses.active), None)
    return None


def find_attention(dot: Node, uses: Uses) -> Attention | None:
    if not (pair := paired(dot, uses)):
        return None
    batch = ops.dot_axes(dot, 0)[1] if dot.op in ops.DOTS else []
    counts = {pair[0].shape[axis] for axis in batch}

    def passes(node: Node, operand: Node) -> bool:
        # Talking heads: a small matrix mixes the heads' logits, or their weights.
        if node.op in ops.DOTS and node.size == dot.size and uses.by_node(node, "product"):
            return math.prod(node.inputs[0].shape[a] for a in ops.dot_axes(node, 0)[0]) in counts
        return is_linear(node, operand, uses.active)

    def normalises(node: Node, operand: Node) -> bool:
        return passes(node, operand) or (node.op == "div" and node.inputs[0] is operand)

    way = follow(dot, passes)
    exps = [user for node in way for user in node.users if user.op in ("exp", "exp2", "logistic")]
    for exp in exps:
        if value := _weighed(follow(exp, normalises), uses):
            # Not a constant on another use of the logits, such as a penalty.
            before = ancestors(exp.inputs, way.__contains__)
            logits = max([dot, *filter(ops.constant_factor, before)], key=lambda x: x.order)
            side, multiplier = _key_side(dot, way, exp), way[logits]
            if dot.op in ops.DOTS:
                size = math.prod(pair[0].shape[axis] for axis in ops.dot_axes(dot, 0)[0])
            else:
                size, inside = dot.inputs[0].size // dot.size, ops.origin(dot.inputs[0])
                multiplier *= math.prod(x[1] for x in map(ops.constant_factor, inside) if x)
            query, key = pair[1 - side], pair[side]
            return Attention(query, key, value, size, logits, multiplier, frozenset(way))
    return None
