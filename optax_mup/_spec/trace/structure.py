"""The parts of a model that muP treats specially: residual streams, attention and logits."""

import collections

from optax_mup._spec.reading import Shape
from optax_mup._spec.trace import frozen, linear, ops, views
from optax_mup._spec.trace.attention import find_attention, paired
from optax_mup._spec.trace.graph import Graph, Node, ancestors
from optax_mup._spec.trace.streams import Streams
from optax_mup._spec.trace.tied import tied_use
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
        self.residuals = Streams(self.nodes, uses, self.products, self.scores).residuals
        self.lengths: dict[Node, float] = collections.defaultdict(int)
        for residual in self.residuals.values():
            self.lengths[residual.stream] = max(self.lengths[residual.stream], residual.depth)
        self._matrices = [use for node in self.nodes for use in uses.by_node(node, "product")]
        self.last = self._last()
        if tied := [use for x in self.nodes if x in self.last and (use := tied_use(x, uses))]:
            for use in tied:
                uses.add(use)
                self.products.add(use.node)
            self.last = self._last()
        self.last |= self._fed_back(graph)
        # The results of frozen matrices, and of the LoRA factors that are added to those.
        self.frozen = {node for node in self.nodes if frozen.is_frozen_product(node, uses)}
        self.adapters = {node for use in self._matrices for node in frozen.adapter(use, uses)}
        readers = [
            frozen.frozen_reader(use, uses, use.held.based or use.node in self.adapters)
            for use in (self._matrices if self.frozen else ())
            if use.node in self.last and not use.inner
        ]
        self.last -= ancestors(filter(None, readers), self.last.__contains__)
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

    def only_squashed(self, use: Use, shape: Shape) -> bool:
        """Whether it goes nowhere but into `exp`, a softmax, a sigmoid or the like."""
        way, ends, seen = self.linear_from(use.node), set(), {use.node: use.view}
        for node in sorted(way, key=lambda x: x.order):
            for side, operand in enumerate(node.inputs):
                # Of parameters that were joined, a slice may hold only the others.
                if operand in seen and (view := views.moved(seen[operand], node, side)).meets(
                    shape
                ):
                    seen.setdefault(node, view)
            ends |= {user.op for user in node.users if user not in way and node in seen}
        return bool(ends) and ends <= ops.SQUASHES | {"reduce_max", "top_k"}

    def is_normed(self, start: Node) -> bool:
        """Whether it is next divided by its own size, or by another activation."""
        ends = (user for node in self.linear_from(start) for user in node.users)
        squares = ("square", "integer_pow", "abs")
        return any(
            x.op in squares
            or (x.op == "mul" and x.inputs[0] is x.inputs[1])
            or (x.op == "div" and x.inputs[1].learned and x.inputs[1] in self._uses.active)
            for x in ends
        )

    def _is_norm(self, use: Use) -> bool:
        def is_near(node: Node) -> bool:
            return node not in self.products and node not in self.residuals

        before = ancestors([use.operand] if use.operand and use.outs else [], is_near)
        return any(node.op in ("sqrt", "rsqrt", "pow") for node in before)

    def _fed_back(self, graph: Graph) -> set[Node]:
        """The output of a head in a loop, which only the loop's next step has layers after."""
        found = set()
        looped = (use.node for use in self._matrices if use.node.loops)
        # A matrix that changes from step to step is one of a stack of layers.
        shared = [x for x in looped if not any(y.looped for y in x.inputs if y in self._uses.held)]
        for node in self._last(ends=("carry",)).intersection(shared) if shared else ():
            way = self.linear_from(node)
            if any(x in graph.outputs or any(y.loops != node.loops for y in x.users) for x in way):
                found |= way.keys()
        return found

    def _last(self, ends: tuple[str, ...] = ()) -> set[Node]:
        """The nodes that no matrix, norm, attention or residual stream comes after.

        The search goes back no further than the operations `ends`.
        """
        later = [*self.products, *self.attentions]
        later += [node for node in self.nodes if self._uses.by_node(node, "window")]
        # A network that predicts a change of its input still ends in a head.
        later += [node for node, residual in self.residuals.items() if residual.skip.learned]
        starts = [x for node in later for x in node.inputs]
        starts += [attention.value for attention in self.attentions.values()]
        last = set(self.nodes) - ancestors(starts, lambda node: node.live and node.op not in ends)
        gains = (use for node in last for use in self._uses.by_node(node, "gain"))
        normed = [use for use in gains if self._is_norm(use)]
        starts = [use.operand for use in normed if use.operand]
        # A running statistic is not made from the activation, which meets it only after the gain.
        running = (use.node for use in normed if use.operand and not use.operand.learned)
        starts += [x for node in running for user in node.users for x in user.inputs]
        return last - ancestors(starts, last.__contains__)
