"""Finds the layers whose matrices are not trained, and how the trained ones stand to them."""

import heapq

from optax_mup._spec.trace import linear, ops, views
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.uses import Use, Uses

_PASSES = ops.MOVES | ops.JOINS | ops.ENTRYWISE | ops.DOTS | {"reduce_sum"}


def is_frozen_product(node: Node, uses: Uses) -> bool:
    """Whether it multiplies by a matrix that has no gradient, wherever that matrix is kept."""
    if uses.by_node(node) or node in uses.held:
        return False
    if node.op == "conv_general_dilated":
        return not node.inputs[1].trains
    sides = (0, 1) if ops.is_contraction(node) else ()
    return any(not node.inputs[i].trains and ops.dot_axes(node, i)[2] for i in sides)


def _linear_start(node: Node, uses: Uses) -> Node:
    """What the node is made from by moves, constants, masks and biases."""
    while made := [x for x in node.inputs if x.floating and x.size == node.size]:
        made = [x for x in made if x.constant is None and not x.random]
        deepest = max(made, key=lambda x: ops.origin(x)[-1].order, default=None)
        if deepest is None or not linear.is_linear(node, deepest, uses.active):
            break
        node = deepest
    return node


def adapter(use: Use, uses: Uses) -> list[Node]:
    """If this is LoRA's second factor on a frozen matrix, the results of both factors."""
    if use.held.summed and use.held.based:
        return [use.node]
    # Otherwise it follows another matrix directly, and its result is added to a frozen product.
    first = use.node if use.held.summed else _linear_start(use.operand or use.node, uses)
    if not (uses.by_node(first, "product") or is_frozen_product(first, uses)):
        return []
    # A frozen product that is subtracted is a teacher's output, and no base.
    way = linear.follow(
        use.node, lambda x, y: x.op != "sub" and linear.is_linear(x, y, uses.active)
    )
    others = (x for node in way if node.op == "add" for x in node.inputs if x not in way)
    based = any(is_frozen_product(_linear_start(x, uses), uses) for x in others)
    return [first, use.node] if based else []


def _is_inside_a_network(node: Node, seen: list[Node]) -> bool:
    """Whether it is a rectifier or a layer norm. `seen` are its inputs that the matrix has made."""
    if node.op == "max":
        clipped = any(user.op == "min" for user in node.users)
        return not clipped and any(x.constant == 0 for x in node.inputs)
    if sizes := [size for x in seen if (size := ops.norm_size(x))]:
        return node.op in ("mul", "div") and sizes == [1]
    return node.op in ("mul", "select_n") and len(set(seen)) > 1


def frozen_reader(use: Use, uses: Uses, inside: bool) -> Node | None:
    """The frozen layer that reads this matrix's output as hidden features, if there is one.

    A generator's output goes into a frozen critic too, and is still an output. So the matrix must
    be known to be `inside` the network, or show it by what its output passes through.
    """
    seen, waiting = {use.node: use.view}, [(x.order, x) for x in use.node.users]
    heapq.heapify(waiting)
    while waiting:
        node = heapq.heappop(waiting)[1]
        if node in seen:
            continue
        made = [x for x in node.inputs if x in seen]
        operand = max(made, key=lambda x: x.size)
        side, view = node.inputs.index(operand), seen[operand]
        summed = ops.dot_axes(node, side)[0] if node.op in ops.DOTS and side < 2 else ()
        if view.axes(summed) & use.outs or node.op == "conv_general_dilated":
            if inside and is_frozen_product(node, uses):
                return node
        elif node.op in _PASSES:
            inside = inside or _is_inside_a_network(node, made)
            seen[node] = views.moved(view, node, side)
            for user in node.users:
                heapq.heappush(waiting, (user.order, user))
    return None
