"""Finds residual streams. A sum is residual if one side is made from the other, by a matrix."""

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
    """The `residuals` among `nodes`. Sums of `logits` are none, whatever they look like."""

    def __init__(
        self, nodes: Sequence[Node], active: set[Node], products: set[Node], logits: Container[Node]
    ) -> None:
        self._active, self._products = active, products
        self._cycle = functools.cache(self._find_cycle)
        self.residuals: dict[Node, Residual] = {}
        inner = ancestors((x for node in products for x in node.inputs), lambda node: node.live)
        sums = {
            node: [self._copies(x) for x in sides]
            for node in nodes
            # A difference at the end of a model is an error against a target.
            if node not in logits and (node.op != "sub" or node in inner)
            if (sides := self._sides(node))
        }
        copies = (x for node, sides in sums.items() for side in sides for x in (node, *side))
        self._bits = {node: 1 << i for i, node in enumerate(dict.fromkeys(copies))}
        # As bit sets: a node's ancestors among those, and the ones that are behind a matrix.
        near, self._far = {}, {}
        for node in nodes:
            above = behind = 0
            for x in (x for x in node.inputs if x.floating):
                above |= near.get(x, 0) | self._bits.get(x, 0)
                behind |= self._far.get(x, 0)
            near[node], self._far[node] = above, above if node in products else behind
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
        if node.op == "scatter-add":
            return node.inputs[::2] if self._active.issuperset(node.inputs[::2]) else []
        whole = all(x in self._active and x.size == node.size for x in node.inputs)
        return node.inputs if node.op in ops.SUMS and whole else []

    def _copies(self, node: Node) -> list[Node]:
        """The node, and those that it is but for a mask, a constant, a gain or a bias."""
        chain = [node]
        while node.op not in ("carry", "scanned", "gather"):
            made = [x for x in node.inputs if x.floating and x in self._active]
            made = [x for x in made if x.learned] or made
            if len(made) != 1 or not is_linear(node, made[0], self._active):
                break
            chain.append(node := made[0])
        return chain

    def _skips(self, copies: list[Node]) -> Iterator[Node]:
        """In `x + attention(x) + mlp(x)`, the second branch starts one sum earlier."""
        yield from copies
        while copies[-1] in self.residuals:
            yield from (copies := self._copies(self.residuals[copies[-1]].skip))

    def _split(self, node: Node, sides: list[list[Node]]) -> tuple[Node, Node, float] | None:
        """The skip, the branch, and how many branches this sum stands for."""
        for skips, (branch, *rest) in [sides] if node.op == "sub" else [sides, sides[::-1]]:
            behind, source = self._far.get(branch, 0), (branch, *rest)[-1]
            # Adding an earlier state of the stream to it, as a U-Net does, makes no branch of it.
            if source in self.residuals or (source.op == "mul" and source in self._stream_of):
                continue
            if any(behind & self._bits[x] for x in self._skips(skips)):
                return skips[0], branch, self._count(node)
            # A scan may carry a branch's output, and add it only as the next step begins.
            late = source.inputs[-1] if source.op == skips[-1].op == "carry" else None
            if late and self._far.get(late, 0) & self._bits[node]:
                return skips[0], late, max(self._count(node) - 1, 0)
        return None

    def _find_cycle(self, loop: Loop) -> set[Node]:
        """What a loop hands from step to step with no matrix in between."""
        cycle = set()
        for carry in (x for x in loop.carries if x.live):
            ahead = follow(carry, lambda x, _: loop in x.loops and x not in self._products)
            cycle |= ancestors(
                carry.inputs[1:], lambda x, ahead=ahead: x in ahead and x.op != "carry"
            )
        return cycle

    def _count(self, node: Node) -> float:
        """A loop adds depth only if it carries the stream, which one over a batch does not."""
        loops = [loop for loop in node.loops if node in self._cycle(loop)]
        # A loop that takes new activations at each step, and no new weights, runs over time.
        given = ([x in self._active for x in loop.scanned if x.floating] for loop in loops)
        return 0 if any(own and all(own) for own in given) else math.prod(x.length for x in loops)
