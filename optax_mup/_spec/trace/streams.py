"""Finds residual streams, and how many branches each has.

In `x + f(x)`, `x` is the skip and `f(x)` the branch. A sum counts as residual if one side is made
from the other by way of a matrix. A stream is a run of such sums, each the skip of the next.
"""

import collections
import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Loop, Node, ancestors
from optax_mup._spec.trace.linear import follow, is_linear
from optax_mup._spec.trace.uses import Uses

_SLICES = {"slice", "dynamic_slice", "split", "unstack"}


class Residual(NamedTuple):
    skip: Node
    branch: Node
    # The first sum of its stream, and how many branches have been added up to this one. That is
    # infinite after a `while_loop`, whose length is not known.
    stream: Node
    depth: float


def _take_turns(steps: list[set[tuple]]) -> bool:
    """Whether the last two steps take different slices of one array.

    A slice is given as its array, followed by whatever says where it lies.
    """
    shared = {x[0] for x in steps[-1]} & {x[0] for x in steps[-2]}
    return any(x[0] in shared for x in steps[-1] ^ steps[-2])


class Streams:
    """Finds the `residuals` among `nodes`, which are in the order of the graph.

    `products` are the results of weight matrices, and `logits` the attention scores, whose sums
    with masks and biases are never residual.
    """

    def __init__(
        self, nodes: Sequence[Node], uses: Uses, products: set[Node], logits: Container[Node]
    ) -> None:
        self._uses, self._active, self._products = uses, uses.active, products
        self._cycle = functools.cache(self._find_cycle)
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
        made_from = self._made_from = collections.defaultdict(int)
        self._through_matrix = collections.defaultdict(int)
        for node in nodes:
            any_way = through = 0
            for x in (x for x in node.inputs if x.floating):
                any_way |= made_from[x] | self._bits.get(x, 0)
                through |= self._through_matrix[x]
            made_from[node] = any_way
            self._through_matrix[node] = any_way if node in products else through
        self._over_time = set[Node]()
        self._follow(nodes, sums)
        if over_time := self._steps_in_time():
            self._over_time = over_time
            self._follow(nodes, sums)

    def _follow(self, nodes: Sequence[Node], sums: dict[Node, list[list[Node]]]) -> None:
        self.residuals: dict[Node, Residual] = {}
        # The stream that each node carries on, and its depth so far. Only a matrix ends a stream.
        self._stream_of: dict[Node, tuple[Node, float]] = {}
        stream_of = self._stream_of
        for node in nodes:
            if found := node in sums and self._split(node, sums[node]):
                skip, branch, count = found
                stream, depth = stream_of.get(skip, (node, 0))
                stream_of[node] = stream, depth + count
                self.residuals[node] = Residual(skip, branch, *stream_of[node])
            elif node not in self._products and (own := [x for x in node.inputs if x in stream_of]):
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
            behind, source = self._through_matrix[branch], (branch, *rest)[-1]
            # What is made from the skip needs a matrix of its own, unlike the GELU's `x + c x³`.
            starts = (
                skips if self._made_from[branch] & self._bits[skips[-1]] else self._skips(skips)
            )
            is_branch = any(behind & self._bits[x] for x in starts)
            inner = self._inner_sums(node, skips[-1], source) if is_branch else []
            # A U-Net adds an earlier state of the stream to a later one. That is not a branch.
            later = source in self.residuals or (source.op == "mul" and source in self._stream_of)
            if later and not inner:
                continue
            if is_branch:
                for x in inner:
                    del self.residuals[x]
                return skips[0], branch, self._count(node)
            # A scan may carry a branch's output, and add it only as the next step begins.
            late = source.inputs[-1] if source.op == skips[-1].op == "carry" else None
            if late and self._through_matrix[late] & self._bits[node]:
                return skips[0], late, max(self._count(node) - 1, 0)
        return None

    def _inner_sums(self, node: Node, start: Node, branch: Node) -> list[Node]:
        """The sums that looked residual, but are only a part of this branch from `start`.

        In a state-space block, `x + f(C s + D u)`, the term `D u` is a shortcut around `C s`.
        """
        inside = ancestors([branch], lambda x: x.order > start.order and x.live)
        sums = {x: self.residuals[x] for x in inside if x in self.residuals}
        bit, found = self._bits[start], []
        for x, (skip, _, stream, depth) in sums.items():
            direct = (self._made_from[skip] | self._bits[skip]) & ~self._through_matrix[skip] & bit
            lone = not any(own.stream is stream and own.depth != depth for own in sums.values())
            # With nothing but sums and gains on the way, it is a later state of the stream itself.
            way = ancestors([skip], inside.__contains__) | {branch}
            changed = any(y.op in ops.NONLINEAR | ops.CLIPS or y in self._products for y in way)
            gated = branch.op == "mul" and all(y.size == branch.size for y in branch.inputs)
            if direct and lone and x.loops == node.loops and (changed or gated):
                found.append(x)
        return found

    def _steps_in_time(self) -> set[Node]:
        """The sums of a Python loop that runs over time, which add no depth.

        As in `_count`, each step takes new activations, and no new weights.
        """
        inputs, found = collections.defaultdict(dict), set()
        for node, residual in self.residuals.items():
            start = self._copies(residual.skip)[-1]
            own = ancestors([residual.branch], lambda x, start=start: x.order > start.order)
            uses = [use for x in own for use in self._uses.by_node(x, "product", "lookup")]
            looks_up = any(use.kind == "lookup" for use in uses)
            slices = {
                (x.inputs[0], x.result, str(x.params), *(y.constant for y in x.inputs[1:]))
                for made in {y for x in own for y in x.inputs}
                for x in ops.origin(made)
                if x.op in _SLICES and x.inputs[0] in self._active and (x.floating or looks_up)
            }
            for use in uses:
                inputs[residual.stream, use.path, use.view.starts][node] = slices
        repeated = {key: steps for key, steps in inputs.items() if len(steps) > 1}
        timed = {key[0] for key, steps in repeated.items() if _take_turns(list(steps.values()))}
        for (stream, *_), steps in repeated.items():
            found |= steps.keys() if stream in timed else set()
        return found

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
        if node in self._over_time:
            return 0
        loops = [loop for loop in node.loops if node in self._cycle(loop)]
        # A loop that takes new activations at each step, and no new weights, runs over time as a
        # recurrent network does. Its sums add no depth.
        given = ([x in self._active for x in loop.scanned if x.floating] for loop in loops)
        return 0 if any(own and all(own) for own in given) else math.prod(x.length for x in loops)
