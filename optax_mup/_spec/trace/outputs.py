"""Follows a weight's output. Only there do fused pieces and densely computed experts show."""

import collections
import functools
import heapq
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from optax_mup._spec.reading import Axes, Shape
from optax_mup._spec.trace import ops, views
from optax_mup._spec.trace.graph import Node, ancestors
from optax_mup._spec.trace.structure import Structure
from optax_mup._spec.trace.uses import Use, Uses
from optax_mup._spec.trace.views import Digit, Selection, View

_PASSES = ops.MOVES | ops.JOINS | ops.ENTRYWISE | {"gather"}
# More runs than this, in no repeating pattern, are an indexing trick and not a fused weight.
_MOST_PIECES = 256


class Output:
    """Where one use's result goes, until it meets another matrix or joins the stream."""

    def __init__(self, use: Use, uses: Uses, structure: Structure) -> None:
        self._uses, self._structure, self._outs = uses, structure, use.outs
        self.views: dict[Node, set[View]] = {use.node: {use.view}}
        # The features that reach each place where they stop being only this weight's output. The
        # halves that a rotary encoding cuts apart reach the same place, so they are one piece.
        self.places: dict[Hashable, set[Selection]] = collections.defaultdict(set)
        # The digits that count experts, and the axes of later weights that sum over those.
        self.experts: set[Digit] = set()
        self.later_experts: list[tuple[str, set[int]]] = []
        self._mixed: set[Node] = set()
        self._shapes: list[set[Digit]] = []
        waiting = [(user.order, user) for user in use.node.users]
        seen = {use.node, *use.node.users}
        heapq.heapify(waiting)
        if not use.node.users:
            self.places[use.node].add(use.view.selection)
        while waiting:
            node = heapq.heappop(waiting)[1]
            if self._visit(node):
                for user in set(node.users) - seen:
                    seen.add(user)
                    heapq.heappush(waiting, (user.order, user))
        # An output that is also used whole only feeds a block-diagonal matrix.
        self.experts = self.experts.intersection(*self._shapes)

    def _visit(self, node: Node) -> bool:
        came = [(i, x, view) for i, x in enumerate(node.inputs) for view in self.views.get(x, ())]
        structure, multiplies = self._structure, ops.is_multiplication(node) or node.op == "div"
        window = self._uses.by_node(node, "window") and node.op not in ops.DOTS
        passes = (node.op in _PASSES or multiplies or window) and node not in structure.residuals
        own = {frozenset(view.selection for view in self.views[x]) for _, x, _ in came}
        strangers = [x for x in ops.learned(node) if x not in self.views and x in self._uses.active]
        ends = not passes or not node.users or (multiplies and (len(own) > 1 or bool(strangers)))
        for side, operand, view in came:
            if ends and operand not in self._mixed:
                self.places[self._place(node, side)].add(view.selection)
                self._shapes.append(self._digits(view, range(len(view.dims))))
            if (node.op in ops.DOTS and side < 2) or (multiplies and strangers):
                self._find_experts(node, side, view)
        if not passes:
            return False
        if ends or all(operand in self._mixed for _, operand, _ in came):
            self._mixed.add(node)
        self.views[node] = {views.moved(view, node, side) for side, _, view in came}
        return True

    def _place(self, node: Node, side: int) -> Hashable:
        """Heads that a Python loop takes one by one are still one query, one key and one value."""
        return self._structure.operands.get(node.inputs[side]) or (node, side)

    def _digits(self, view: View, dims: Iterable[int]) -> set[Digit]:
        return {d for dim in dims for d in view.dims[dim] if d.stride and d.axes[0] in self._outs}

    def _find_experts(self, node: Node, side: int, view: View) -> None:
        """Experts each have a weight of their own next, or are weighed by a router's gates."""
        if node.inputs[side] in self._structure.operands:
            return
        other, every = node.inputs[1 - side], self._digits(view, range(len(view.dims)))
        if node.op in ops.DOTS:
            summed, batch, free = ops.dot_axes(node, side)
            for later in self._uses.by_node(node, "product"):
                self.experts |= self._digits(view, batch) if self._digits(view, summed) else set()
                for dim, own in zip(summed, ops.dot_axes(node, 1 - side)[0], strict=True):
                    if set(view.dims[dim]) <= self.experts:
                        self.later_experts.append((later.path, later.held.view.axes([own])))
            weighed, spread = self._digits(view, summed or batch), self._digits(view, free)
        else:
            varying = [dim for dim, size in enumerate(other.shape) if size > 1]
            weighed = self._digits(view, varying) if len(view.dims) else set()
            spread = every - weighed
        if weighed and spread and not self._uses.by_node(node) and self._is_gate(other):
            self.experts |= weighed

    def _is_gate(self, node: Node) -> bool:
        stops = self._structure.products, self._structure.residuals, self.views
        behind = ancestors([node], lambda x: x.learned and not any(x in own for own in stops))
        return any(x.op in ("exp", "logistic", "top_k", "sort") for x in behind)


class Pieces(NamedTuple):
    sizes: tuple[int, ...] = ()
    interleave: int = 1

    @property
    def firsts(self) -> list[int]:
        """The first feature of each piece."""
        return (np.cumsum([0, *self.sizes[:-1]]) // self.interleave).tolist()


@functools.lru_cache(maxsize=256)
def pieces(
    shape: Shape,
    axes: Axes,
    places: frozenset[frozenset[Selection]],
    experts: frozenset[Digit],
    groups: int,
) -> Pieces:
    """Features are one piece if they go to the same places."""
    masks = [views.mask(shape, axes, place) for place in places]
    if not masks or (all(mask.all() for mask in masks) and not experts and groups == 1):
        return Pieces()
    labels = np.arange(len(masks[0])) * groups // len(masks[0])
    positions = np.indices([shape[axis] for axis in axes]).reshape(len(axes), -1)
    splits = [positions[axes.index(d.axes[0])] // d.stride % d.size for d in experts]
    for split in (*masks, *splits):
        labels = np.unique(labels * (split.max() + 1) + split, return_inverse=True)[1]
    # Padding that nothing reads is no piece of its own.
    if len(np.unique(labels[np.any(masks, axis=0)])) < 2:
        return Pieces()
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    runs, turns = np.diff(starts, append=len(labels)), int(np.sum(labels[starts] == labels[0]))
    if (
        len(labels) % turns == 0
        and (labels.reshape(turns, -1) == labels[: len(labels) // turns]).all()
    ):
        return Pieces(tuple((runs[: len(runs) // turns] * turns).tolist()), turns)
    return Pieces(tuple(runs.tolist())) if len(runs) <= _MOST_PIECES else Pieces()
