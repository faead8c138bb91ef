"""The parts of a model that muP treats specially: residual streams, attention and logits."""

import collections

from optax_mup._spec.trace import frozen, linear, ops
from optax_mup._spec.trace.attention import find_attention, paired
from optax_mup._spec.trace.graph import Graph, Node, ancestors
from optax_mup._spec.trace.streams import Streams
from optax_mup._spec.trace.uses import Use, Uses


class Structure:
    def __init__(self, graph: Graph, uses: Uses) -> None:
        self._uses = uses
        self.nodes = [node for node in graph.nodes if node.live]
        self.products = {node for node in self.nodes if uses.by_node(node, "product", "kernel")}
        self.attentions = {x: found for x in self.nodes if (found := find_attention(x, uses))}
        self.operands = {
            node: name
            for attention in self.attentions.values()
            for name, node in zip(("query", "key", "value"), attention, strict=False)
        }
        self.scores = {node for attention in self.attentions.values() for node in attention.way}
        self.residuals = Streams(self.nodes, uses.active, self.products, self.scores).residuals
        self.lengths: dict[Node, float] = collections.defaultdict(int)
        for residual in self.residuals.values():
            self.lengths[residual.stream] = max(self.lengths[residual.stream], residual.depth)
        # The results of frozen matrices, and of the LoRA factors that are added to those.
        self.frozen = {node for node in self.nodes if frozen.is_frozen_product(node, uses)}
        self._matrices = [use for node in self.nodes for use in uses.by_node(node, "product")]
        self.adapters = {node for use in self._matrices for node in frozen.adapter(use, uses)}
        self.last = self._last()
        # Similarities between two towers are logits too.
        ends = [
            node
            for node in self.last
            if node in self.products
            or ((pair := paired(node, uses)) and all(x.learned and x in self.last for x in pair))
        ]
        self.logits = self.scores.union(*map(self.linear_from, ends))

    def is_linear(self, node: Node, operand: Node) -> bool:
        return linear.is_linear(node, operand, self._uses.active) and node not in self.residuals

    def linear_from(self, start: Node) -> dict[Node, float]:
        return linear.follow(start, self.is_linear)

    def only_squashed(self, start: Node) -> bool:
        """Whether it goes nowhere but into `exp`, a softmax, a sigmoid or the like."""
        way = self.linear_from(start)
        ends = {user.op for node in way for user in node.users if user not in way}
        return bool(ends) and ends <= ops.SQUASHES | {"reduce_max", "top_k"}

    def _is_norm(self, use: Use) -> bool:
        def is_near(node: Node) -> bool:
            return node not in self.products and node not in self.residuals

        before = ancestors([use.operand] if use.operand and use.outs else [], is_near)
        return any(node.op in ("sqrt", "rsqrt", "pow") for node in before)

    def _last(self) -> set[Node]:
        """The nodes that no matrix, norm, attention or residual stream comes after."""
        later = [*self.products, *self.attentions]
        later += [node for node in self.nodes if self._uses.by_node(node, "window")]
        # A network that predicts a change of its input still ends in a head.
        later += [node for node, residual in self.residuals.items() if residual.skip.learned]
        starts = [x for node in later for x in node.inputs]
        starts += [attention.value for attention in self.attentions.values()]
        last = set(self.nodes) - ancestors(starts, lambda node: node.live)
        readers = (
            frozen.frozen_reader(use, self._uses, use.held.based or use.node in self.adapters)
            for use in (self._matrices if self.frozen else ())
            if use.node in last and not use.inner
        )
        last -= ancestors(filter(None, readers), last.__contains__)
        gains = (use for node in last for use in self._uses.by_node(node, "gain"))
        normed = [use for use in gains if self._is_norm(use)]
        starts = [use.operand for use in normed if use.operand]
        # A running statistic is not made from the activation, which meets it only after the gain.
        running = (use.node for use in normed if use.operand and not use.operand.learned)
        starts += [x for node in running for user in node.users for x in user.inputs]
        return last - ancestors(starts, last.__contains__)
