"""What a watched layer is made from, which tells a fault of its own from one that it inherits."""

from collections.abc import Container
from typing import NamedTuple

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.attention import paired
from optax_mup._spec.trace.graph import Node, ancestors
from optax_mup._spec.trace.roles import Roles


class Upstream(NamedTuple):
    # The nearest activations whose sizes set the layer's own.
    inputs: list[Node]
    # How many times as fast as those it may shrink, as 2 after a squared ReLU.
    power: int
    # How much smaller it may rightly be, as a query or key that scales its attention's logits.
    factor: float
    # The number of groups of each convolution on the way, by its kernel's path.
    groups: dict[str, int]


def upstream(node: Node, watched: Container[Node], roles: Roles) -> Upstream:
    uses, inputs = roles.uses, {}

    def is_activation(x: Node) -> bool:
        return x.learned and x.data and x.floating and not x.in_shard and x.size > 0

    def passes(x: Node) -> bool:
        normed = x.op in ("mul", "div") and any(map(ops.norm_size, filter(is_activation, x.inputs)))
        # A product of two activations, as in attention, sums over the width or takes a mean.
        ends = x in watched or normed or x in roles.structure.residuals or paired(x, uses)
        if is_activation(x) and ends and (x is not node or paired(x, uses)):
            inputs[x] = None
        return (is_activation(x) or x is node) and x not in inputs

    way = sorted(ancestors([node], passes), key=lambda x: x.order)
    curved = any(x.op in ops.ENTRYWISE - ops.COPIES - ops.SUMS for x in way if not _is_scaling(x))
    groups = {
        use.path: x.params["feature_group_count"]
        for x in way
        if x.op == "conv_general_dilated"
        for use in uses.by_node(x)
        if use.path in roles.found and roles.found[use.path].role == "hidden"
    }
    nearest = sorted(inputs, key=lambda x: x.order)
    return Upstream(nearest, 1 + curved, _attention_factor(node, roles), groups)


def _attention_factor(node: Node, roles: Roles) -> float:
    """If this makes a query or key, what `q·k` still needs to be divided by the head size."""
    for x in roles.structure.attentions.values():
        if node in ancestors([x.query, x.key], lambda y: y not in roles.structure.products):
            return 1 / (x.multiplier * x.head_size)
    return 1.0


def _is_scaling(node: Node) -> bool:
    """Whether it multiplies or divides an activation by a constant or by a parameter."""
    return node.op in ("mul", "div") and not all(x.data for x in node.inputs)


def scaled_branches(watched: Container[Node], roles: Roles) -> list[Node]:
    """The residual branches that a constant scales after their last watched layer."""
    found = []
    for residual in roles.structure.residuals.values():
        for node in ops.origin(residual.branch):
            if node in watched:
                break
            if ops.constant_factor(node):
                found.append(residual.branch)
                break
    return found
