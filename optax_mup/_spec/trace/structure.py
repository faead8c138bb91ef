"""Finds the parts of a model that muP treats specially: residual streams, attention and logits."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.graph import Graph, Node, ancestors
from optax_mup._spec.trace.uses import Uses


class Residual(NamedTuple):
    skip: Node
    branch: Node
    # The first addition of its stream, and how many have been made up to this one.
    stream: Node
    depth: int


class Attention(NamedTuple):
    query: Node
    key: Node
    value: Node
    head_size: int
    # The logits after the last constant on them, and the product of those constants.
    logits: Node
    multiplier: float


def soft_cap(node: Node) -> bool:
    """Whether this is the `tanh` of `c × tanh(x / c)`, which leaves a small x as it is."""
    if node.op != "tanh" or len(node.users) != 1:
        return False
    before, after = ops.constant_factor(node.inputs[0]), ops.constant_factor(node.users[0])
    return bool(before and after and math.isclose(before[1] * after[1], 1, rel_tol=0.02))


class Structure:
    def __init__(self, graph: Graph, uses: Uses) -> None:
        self._uses = uses
        self.nodes = [node for node in graph.nodes if node.live]
        self.products = {node for node in self.nodes if uses.by_node(node, "product", "kernel")}
        # Attention comes first, since a bias that every layer adds to its logits looks like a skip.
        self.residuals: dict[Node, Residual] = {}
        dots = [node for node in self.nodes if self._joins_activations(node)]
        self.attentions = {node: found for node in dots if (found := self._attention(node))}
        self.logits = {x for start in self.attentions for x, _ in self.linear_from(start)}
        self.residuals = self._residuals()
        self.lengths: dict[Node, int] = collections.defaultdict(int)
        for residual in self.residuals.values():
            self.lengths[residual.stream] = max(self.lengths[residual.stream], residual.depth)
        self.operands = {
            node: name
            for attention in self.attentions.values()
            for name, node in zip(("query", "key", "value"), attention, strict=False)
        }
        self.last = self._last()
        # Similarities between two towers are logits too.
        ends = [node for node in (*self.products, *dots) if node in self.last]
        ends = [x for x in ends if x in self.products or all(map(self._is_output, x.inputs[:2]))]
        self.logits |= {x for start in ends for x, _ in self.linear_from(start)}

    def _is_output(self, node: Node) -> bool:
        return node.learned and node in self.last

    def _joins_activations(self, node: Node) -> bool:
        plain = ops.is_contraction(node) and not self._uses.by_node(node)
        return plain and node.learned and self._uses.active.issuperset(node.inputs[:2])

    def linear_from(self, start: Node) -> Iterator[tuple[Node, float]]:
        """All that is `start` but for moves, sums, masks and factors, with the constants on it."""
        waiting, seen = [(start, 1.0)], {start}
        while waiting:
            node, multiplier = waiting.pop()
            yield node, multiplier
            for user in node.users:
                if user not in seen and self.is_linear(user, node):
                    seen.add(user)
                    scaled = ops.constant_factor(user)
                    waiting.append((user, multiplier * (scaled[1] if scaled else 1)))

    def is_linear(self, node: Node, operand: Node) -> bool:
        if node.op == "div" or ops.is_multiplication(node):
            first, second = node.inputs
            other = second if first is operand else first
            fixed = not other.learned or other not in self._uses.active
            return fixed and (node.op != "div" or first is operand)
        passes = node.op in ops.MOVES | ops.JOINS | ops.SUMS | {"neg", "gather"} or soft_cap(node)
        return passes and node not in self.residuals

    def _residuals(self) -> dict[Node, Residual]:
        """A sum is residual if one side is made from the other, by way of a weight matrix."""
        active, bits = self._uses.active, {}
        sums = {
            node: [ops.origin(x) for x in node.inputs]
            for node in self.nodes
            if node.op in ("add", "add_any")
            and node not in self.logits
            and all(x in active and x.size == node.size for x in node.inputs)
        }
        for node in (x for sides in sums.values() for side in sides for x in side):
            bits.setdefault(node, 1 << len(bits))
        # As bit sets: a node's ancestors among the summands, and those that are behind a matrix.
        near, far, found, stream_of = {}, {}, {}, {}

        def skips(copies: list[Node]) -> Iterator[Node]:
            """In `x + attention(x) + mlp(x)`, the second branch starts one sum earlier."""
            yield from copies
            while copies[-1] in found:
                yield from (copies := ops.origin(found[copies[-1]].skip))

        for node in self.nodes:
            above = behind = 0
            for x in node.inputs:
                if x.floating:
                    above, behind = above | near.get(x, 0) | bits.get(x, 0), behind | far.get(x, 0)
            near[node], far[node] = above, above if node in self.products else behind
            for side, own in enumerate(sums.get(node, ())):
                skip, branch = node.inputs[side], node.inputs[1 - side]
                if node not in found and any(far.get(branch, 0) & bits[x] for x in skips(own)):
                    stream, depth = stream_of.get(skip, (node, 0))
                    stream_of[node] = stream, depth + node.repeats
                    found[node] = Residual(skip, branch, *stream_of[node])
            carried = [stream_of[x] for x in node.inputs if x in stream_of]
            if carried and node not in found and node not in self.products:
                stream_of[node] = max(carried, key=lambda pair: pair[1])
        return found

    def _attention(self, dot: Node) -> Attention | None:
        """A product of two activations is attention if its softmax then weighs a third."""
        logits, multiplier, exps = dot, 1.0, []
        for node, factor in self.linear_from(dot):
            if ops.constant_factor(node) and node.order > logits.order:
                logits, multiplier = node, factor
            exps += [user for user in node.users if user.op in ("exp", "exp2")]
        waiting, seen = exps[:1], set()
        while waiting:
            node = waiting.pop()
            for user in (x for x in node.users if x not in seen and x not in self.residuals):
                seen.add(user)
                if self._joins_activations(user):
                    value = user.inputs[user.inputs[0] is node]
                    key = self._key_side(dot, exps[0])
                    size = math.prod(dot.inputs[0].shape[a] for a in ops.dot_axes(dot, 0)[0])
                    query, key = dot.inputs[1 - key], dot.inputs[key]
                    return Attention(query, key, value, size, logits, multiplier)
                if user.op in ops.MOVES | ops.JOINS | {"div"} or ops.is_multiplication(user):
                    waiting.append(user)
        return None

    def _key_side(self, dot: Node, exp: Node) -> int:
        """The softmax sums over the keys. With a single key, either side can take the factor."""
        seen = {dot: views.whole(dot.shape)}
        for node in sorted([x for x, _ in self.linear_from(dot)][1:], key=lambda x: x.order):
            for side, x in enumerate(node.inputs):
                if x in seen:
                    seen[node] = views.moved(seen[x], node, side)
        sums = [x for node in (exp, *exp.users) for x in node.users if x.op == "reduce_sum"]
        view = seen.get(exp.inputs[0])
        summed = view.axes(sums[0].params["axes"]) if view and sums else set()
        _, batch, free = ops.dot_axes(dot, 0)
        return 0 if summed and max(summed) < len(batch) + len(free) else 1

    def _last(self) -> set[Node]:
        """The nodes that no matrix, norm, attention or residual stream comes after."""
        uses = [use for node in self.nodes for use in self._uses.by_node(node, "gain", "window")]
        later = [*self.products, *self.attentions]
        later += [use.node for use in uses if use.outs]
        # A network that predicts a change of its input still ends in a head.
        later += [node for node, residual in self.residuals.items() if residual.skip.learned]
        starts = [x for node in later for x in node.inputs]
        starts += [attention.value for attention in self.attentions.values()]
        return set(self.nodes) - ancestors(starts, lambda node: node.live)

    def only_squashed(self, start: Node) -> bool:
        """Whether it goes nowhere but into `exp`, a softmax, a sigmoid or the like."""
        ends = {
            user.op
            for node, _ in self.linear_from(start)
            for user in node.users
            if not self.is_linear(user, node)
        }
        return bool(ends) and ends <= ops.SQUASHES | {"reduce_max", "top_k"}
