"""Finds residual streams, and how many branches each has.

In `x + f(x)`, `x` is the skip and `f(x)` the branch. A sum counts as residual if one side is made
from the other by way of a matrix. A stream is a run of such sums, each the skip of the next.
"""

import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Loop, Node, ancestors
from optax_mup._spec.trace.linear import follow, is_linear


class Residual(NamedTuple):
    skip: Node
    branch: Node
    # The first sum of its stream, and how many branches have been added up to this one. That is
    # infinite after a `while_loop`, whose length is not known.
    stream: Node
    depth: float


class Streams:
    """Finds the `residuals` among `nodes`, which are in the order of the graph.

    `active` are the activations, `products` the results of weight matrices, and `logits` the
    attention scores, whose sums with masks and biases are never residual.
    """

    def __init__(
        self, nodes: Sequence[Node], active: set[Node], products: set[Node], logits: Container[Node]
    ) -> None:
        self._active, self._products = active, products
        self._cycle = functools.cache(self._find_cycle)
        self.residuals: dict[Node, Residual] = {}
        # Each sum of two activations, with both of its sides traced back through plain copies.
        inner = ancestors((x for node in products for x in node.inputs), lambda node: node.live)
        sums = {
            node: [self._copies(x) for x in sides]
            for node in nodes
            # A subtraction that no matrix follows is the loss, comparing an output with a target.
            if node not in logits and (node.op != "sub" or node in inner)
            if (sides := self._sides(node))
        }
        copies = (x for node, sides in sums.items() for side in sides for x in (node, *side))
        self._bits = {node: 1 << i for i, node in enumerate(dict.fromkeys(copies))}
        # For every node, which of those copies it is made from, and which of them by way of a
        # matrix. Each set is the bits of an integer, since sets of nodes would be slow when deep.
        made_from, self._through_matrix = {}, {}
        for node in nodes:
            any_way = through = 0
            for x in (x for x in node.inputs if x.floating):
                any_way |= made_from.get(x, 0) | self._bits.get(x, 0)
                through |= self._through_matrix.get(x, 0)
            made_from[node] = any_way
            self._through_matrix[node] = any_way if node in products else through
        # The stream that each node carries on, and its depth so far. Only a matrix ends a stream.
        self._stream_of: dict[Node, tuple[Node, float]] = {}
        stream_of = self._stream_of
        for node in nodes:
            if found := node in sums and self._split(node, sums[node]):
                skip, branch, count = found
                stream, depth = stream_of.get(skip, (node, 0))
                stream_of[node] = stream, depth + count
                self.residuals[node] = Residual(skip, branch, *stream_of[node])
            elif node not in products and (own := [x for x in node.inputs if x in stream_of]):
                stream_of[node] = max(map(stream_of.__getitem__, own), key=lambda pair: pair[1])

    def _sides(self, node: Node) -> list[Node]:
        """The two activations that this node adds, or nothing if it is no such sum."""
        if node.op == "scatter-add":
            return node.inputs[::2] if self._active.issuperset(node.inputs[::2]) else []
        whole = all(x in self._active and x.size == node.size for x in node.inputs)
        return node.inputs if node.op in ops.SUMS and whole else []

    def _copies(self, node: Node) -> list[Node]:
        """The node, then each earlier one that differs only by a mask, constant, gain or bias."""
        chain = [node]
        while node.op not in ("carry", "scanned", "gather"):
            made = [x for x in node.inputs if x.floating and x in self._active]
            made = [x for x in made if x.learned] or made
            if len(made) != 1 or not is_linear(node, made[0], self._active):
                break
            chain.append(node := made[0])
        return chain

    def _skips(self, copies: list[Node]) -> Iterator[Node]:
        """The nodes from which a branch may start, if `copies` is the other side of its sum.

        Those include the skips of earlier sums: in `x + attention(x) + mlp(x)`, the second branch
        is added to `x + attention(x)`, but reads `x`.
        """
        yield from copies
        while copies[-1] in self.residuals:
            yield from (copies := self._copies(self.residuals[copies[-1]].skip))

    def _split(self, node: Node, sides: list[list[Node]]) -> tuple[Node, Node, float] | None:
        """The skip, the branch and how often the sum runs, or None if it is not residual."""
        for skips, (branch, *rest) in [sides] if node.op == "sub" else [sides, sides[::-1]]:
            behind, source = self._through_matrix.get(branch, 0), (branch, *rest)[-1]
            # A U-Net adds an earlier state of the stream to a later one. That is not a branch.
            if source in self.residuals or (source.op == "mul" and source in self._stream_of):
                continue
            if any(behind & self._bits[x] for x in self._skips(skips)):
                return skips[0], branch, self._count(node)
            # A scan may carry a branch's output, and add it only as the next step begins.
            late = source.inputs[-1] if source.op == skips[-1].op == "carry" else None
            if late and self._through_matrix.get(late, 0) & self._bits[node]:
                return skips[0], late, max(self._count(node) - 1, 0)
        return None

    def _find_cycle(self, loop: Loop) -> set[Node]:
        """The nodes on the way from a loop's carry to its next value that passes no matrix."""
        cycle = set()
        for carry in (x for x in loop.carries if x.live):
            ahead = follow(carry, lambda x, _: loop in x.loops and x not in self._products)
            cycle |= ancestors(
                carry.inputs[1:], lambda x, ahead=ahead: x in ahead and x.op != "carry"
            )
        return cycle

    def _count(self, node: Node) -> float:
        """How many branches a sum stands for: one for each step of the loops over layers around it.

        A loop counts only if the stream is its carry. One over a batch has no such carry.
        """
        loops = [loop for loop in node.loops if node in self._cycle(loop)]
        # A loop that takes new activations at each step, and no new weights, runs over time as a
        # recurrent network does. Its sums add no depth.
        given = ([x in self._active for x in loop.scanned if x.floating] for loop in loops)
        return 0 if any(own and all(own) for own in given) else math.prod(x.length for x in loops)
