"""Recognises a rotary encoding: a map that mixes a head's features, and keeps their length."""

import heapq
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_mup import _checks
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.norms import scaled

_PICKS = ops.COPIES | {"reshape", "squeeze", "slice", "split", "unstack", "rev", "real", "imag"}
_PICKS |= {"broadcast_in_dim", "transpose"}
_JOINS = {"concatenate", "stack", "complex"}


class Rotation(NamedTuple):
    # What is rotated. It has as many entries as the result.
    source: Node
    # The axes of the source that the result begins with. Only the others are mixed.
    kept: tuple[int, ...]
    # The most that it lengthens a vector, as a table for long contexts may.
    stretch: float


def _largest(table: Node, of_angles: bool) -> float | None:
    """A bound on the entries. An argument that a rotation takes `of_angles` is taken to have 1."""
    if table.constant is not None:
        return abs(table.constant)
    kind = table.aval.dtype
    if table.op in ("sin", "cos") or kind == np.dtype(bool):
        return 1.0
    if table.op == "exp" and jnp.issubdtype(kind, jnp.complexfloating):
        return 1.0
    if table.op == "given" and not _checks.is_traced(value := table.params["value"]):
        return float(np.abs(np.asarray(value)).max())
    if not table.inputs:
        return 1.0 if of_angles and table.op in ("input", "given") else None
    if table.op in ops.MOVES | {"gather", "neg", "real", "imag", "stop_gradient"}:
        return _largest(table.inputs[0], of_angles)
    if table.op in _JOINS | {"select_n", "mul"}:
        each = [_largest(x, of_angles) for x in table.inputs[table.op == "select_n" :]]
        # A lookup gives NaN for a position outside its table.
        known = [x for x in each if x is not None and not np.isnan(x)]
        return None if None in each else float((np.prod if table.op == "mul" else np.max)(known))
    return None


def _stretch(node: Node, source: Node, in_sum: bool = False) -> float | None:
    if node is source:
        return None if in_sum else 1.0
    learned = [x for x in node.inputs if x.learned]
    if found := scaled(node):
        inner = _stretch(found[0], source, in_sum)
        return inner and inner * abs(found[1])
    if node.op == "mul":
        table = next(x for x in node.inputs if not x.learned)
        of_angles = in_sum or jnp.issubdtype(node.aval.dtype, jnp.complexfloating)
        inner, largest = _stretch(learned[0], source), _largest(table, of_angles)
        return inner and largest and inner * largest
    # The two terms of a sum hold the cosines and the sines, so their squares add up to the larger.
    each = [_stretch(x, source, in_sum or node.op in ops.SUMS) for x in learned]
    return None if None in each else max(filter(None, each), default=0.0)


def _kept(node: Node, source: Node) -> tuple[int, ...]:
    if node is source:
        return tuple(range(len(node.shape)))
    each = []
    for x in (x for x in node.inputs if x.learned):
        kept = _kept(x, source)
        # `vmap` moves the axis of the heads to the front, and back.
        order = node.params["permutation"] if node.op == "transpose" else range(len(x.shape))
        turned = node.params["dimensions"] if node.op == "rev" else ()
        each.append([])
        for axis, size in zip(order, node.shape, strict=False):
            if axis >= len(kept) or x.shape[axis] != size or axis in turned:
                break
            each[-1].append(kept[axis])
    agreed = itertools.takewhile(lambda axes: len(set(axes)) == 1, zip(*each, strict=False))
    return tuple(axes[0] for axes in agreed)


def _mixes(node: Node, learned: list[Node]) -> bool:
    if node.op == "mul":
        return len(learned) == 1
    if node.op in _JOINS | ops.SUMS:
        return len(learned) == len(node.inputs)
    if node.op in ("gather", "dynamic_slice"):
        # Older versions of JAX write `x[..., ::2]` so.
        known = all(x.value is not None for x in node.inputs[1:])
        return known and node.size < node.inputs[0].size
    return bool(scaled(node)) or (node.op in _PICKS and node.size <= node.inputs[0].size)


def find_rotation(node: Node) -> Rotation | None:
    """The rotation that ends in this node, if there is one."""
    waiting, seen = [(-node.order, node)], {node}
    while waiting:
        _, own = heapq.heappop(waiting)
        # All ways back have met here.
        if not waiting and own is not node and own.size == node.size:
            stretch = _stretch(node, own)
            return Rotation(own, _kept(node, own), stretch) if stretch else None
        learned = [x for x in own.inputs if x.learned]
        if not (learned and _mixes(own, learned)):
            return None
        for x in learned:
            if x not in seen:
                seen.add(x)
                heapq.heappush(waiting, (-x.order, x))
    return None
