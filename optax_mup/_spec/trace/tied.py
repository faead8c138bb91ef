"""Finds logits that are tied to only some rows of a table, or to it under `stop_gradient`."""

import math

from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.uses import Held, Use, Uses


def _way_from_table(node: Node) -> list[Node]:
    """The node, and those that it only takes rows from, with the earliest last."""
    way = ops.origin(node)
    while way[-1].op in ("gather", "stop_gradient"):
        way += ops.origin(way[-1].inputs[0])
    return way


def tied_use(node: Node, uses: Uses) -> Use | None:
    """The table's use, if this is the inner product of its rows with an activation made from it."""
    product = ops.origin(node.inputs[0])[-1] if node.op == "reduce_sum" else node
    written = product is not node and product.op == "mul" and product.shape == node.inputs[0].shape
    if not (written or ops.is_contraction(node)) or uses.by_node(node) or uses.by_node(product):
        return None
    for side in 0, 1:
        *way, table = _way_from_table(product.inputs[side])
        other, paths = product.inputs[1 - side], [held.path for held in uses.held.get(table, ())]
        if table.inputs or not table.trains & other.trains or _way_from_table(other)[-1] is table:
            continue
        view, lookup = views.whole(table.shape), uses.by_path[paths[0]][0]
        for step in reversed(way):
            view = views.moved(view, step, 0)
        summed = node.params["axes"] if written else ops.dot_axes(node, side)[0]
        if lookup.kind == "lookup" and view.axes(summed) == lookup.outs:
            multiplier = math.prod(x[1] for x in map(ops.constant_factor, way) if x)
            held, moved = Held(paths[0], view, multiplier), views.moved(view, node, side)
            return Use("product", held, node, moved, other, set(lookup.outs), set(lookup.ins))
    return None
