"""Finds the weights that a model computes from its parameters and from other arrays.

An array outside `params` may be the batch, but it may as well be a frozen matrix, a quantiser's
scale or a spectral norm's vector, and nothing marks which. The use shows it. In an activation, a
parameter has been summed over, or is repeated for each example. In a weight, such as `W + A @ B`,
each of its entries is still there once when the product comes.
"""

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Graph, Node, ancestors

_KEEPS = ops.MOVES | ops.JOINS | ops.ENTRYWISE


def _weight_sides(node: Node) -> tuple[int, ...]:
    """The operands of this node that may be a matrix or a table."""
    if ops.is_contraction(node):
        return 0, 1
    return {"conv_general_dilated": (1,), "gather": (0,)}.get(node.op, ())


def _only_multiplies(node: Node) -> bool:
    return all(
        _only_multiplies(user) if user.op in ops.MOVES else _weight_sides(user)
        for user in node.users
    )


def computed_weights(graph: Graph) -> set[Node]:
    """The nodes on the way from parameters to such weights. None of them is an activation."""
    # Sets of parameters, as in `Node.trains`: those whose entries a node holds once each, and those
    # that have been applied to something else on the way to it.
    whole = {node: node.trains for node in graph.params.values() if len(node.shape) > 1}
    applied: dict[Node, int] = {}
    # The products of two parameters, and what is made of them.
    factored: set[Node] = set()
    # What has met an outside array of its own size, which may have been a batch of one.
    merged: set[Node] = set()
    weights = []
    for node in (node for node in graph.nodes if node.learned and node.inputs):
        own, before, sides = 0, 0, _weight_sides(node)
        # A step that is added with no gradient, as in first-order MAML, leaves a weight a weight.
        for x in (x for x in node.inputs if x.trains or node.op not in ops.SUMS):
            before |= applied.get(x, 0)
        parts = [x for x in node.inputs if whole.get(x)]
        if sides and len(parts) == 2 and merged.isdisjoint(parts):
            own = node.trains
            factored.add(node)
        elif sides or node.op == "conv_general_dilated":
            before |= node.trains
            if len(parts) == 1 and any(node.inputs[side] is parts[0] for side in sides):
                weights += parts
        elif node.op in _KEEPS and len(node.shape) > 1:
            parts = [x for x in parts if x.size >= node.size or node.op in ops.JOINS]
            if not factored.isdisjoint(parts):
                factored.add(node)
            fixed = [ops.origin(x)[-1] for x in node.inputs if x.outside and not x.trains]
            if not merged.isdisjoint(parts) or any(x.size >= node.size for x in fixed):
                merged.add(node)
            # With one example, `x + positions` looks like `W + change`, but it has other uses too.
            shifts = fixed and node.op in ops.SUMS | {"concatenate", "stack"}
            for x in parts if not shifts or node in factored or _only_multiplies(node) else ():
                own |= whole[x]
        applied[node] = before
        # A weight may be divided by its own norm, but by nothing that another weight has made.
        whole[node] = 0 if before & ~own else own
    computed = (x for x in weights if x.outside or applied.get(x))
    return ancestors(computed, lambda node: node.learned)
