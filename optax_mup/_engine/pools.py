"""Joins stacks of one matrix shape, wide with tall, before they are assigned to devices.

A stack is padded to a multiple of the devices. Six stacks of 32 layers would each be padded to 256
devices, and every device would work on six matrices, most of them zeros.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optax_mup._engine import pieces
from optax_mup._engine.devices import Stack, StackAxis
from optax_mup._engine.job import MATRICES, Fields, model_matrix
from optax_mup._engine.sharding import sharded_like


def _count(stack: Stack) -> int:
    return math.prod(axis.length for axis in stack.axes)


def _pools(plan: Sequence[Stack], stacks: Sequence[Fields], devices: int) -> list[list[int]]:
    """The indices of the stacks in each pool. Most pools are one stack, left as it is."""
    kinds, pools = collections.defaultdict(list), []
    for i, (stack, fields) in enumerate(zip(plan, stacks, strict=True)):
        placed = any(axis.held or axis.experts for axis in stack.axes)
        # Cutting pieces, or merging axes that are already sharded, would move data twice.
        if placed or len(stack.form.pieces) > 1 or _count(stack) % devices == 0:
            pools.append([i])
        else:
            dtypes = tuple(sorted((name, x.dtype.name) for name, x in fields.items()))
            kinds[stack.rule, tuple(sorted(pieces.runs(stack.form)[0].shape)), dtypes].append(i)
    for same in kinds.values():
        counts = [_count(plan[i]) for i in same]
        saves = math.ceil(sum(counts) / devices) < sum(math.ceil(n / devices) for n in counts)
        pools += [same] if saves else [[i] for i in same]
    return pools


def _described(same: Sequence[Stack]) -> Stack:
    rule, leaf, _ = same[0]
    columns, rows = sorted(pieces.runs(leaf)[0].shape)
    sides = {"in_axes": (0,), "out_axes": (1,), "in_sizes": (rows,), "out_sizes": (columns,)}
    form = dataclasses.replace(leaf, shape=(rows, columns), **sides)
    return Stack(rule, form, (StackAxis(sum(map(_count, same))),))


def _flattened(stack: Stack, fields: Fields) -> Fields:
    (run,) = pieces.runs(stack.form)
    flat = {run.oriented(n): pieces.cut(stack.form, run, n, x) for n, x in fields.items()}
    return pieces.flip(flat) if run.flipped else flat


def _restored(stack: Stack, fields: Fields) -> Fields:
    (run,) = pieces.runs(stack.form)
    leading = tuple(axis.length for axis in stack.axes)
    flat = pieces.flip(fields) if run.flipped else fields
    return {run.oriented(n): pieces.join(stack.form, n, [x], leading) for n, x in flat.items()}


def pooled(
    function: Callable[[list[Stack], list[Fields]], list[Fields]],
    devices: int,
    plan: Sequence[Stack],
    stacks: Sequence[Fields],
) -> list[Fields]:
    """`function(plan, stacks)`, run on pools in place of the stacks that would be padded."""
    pools, described, given = _pools(plan, stacks, devices), [], []
    for pool in pools:
        if len(pool) == 1:
            described.append(plan[pool[0]])
            given.append(stacks[pool[0]])
        else:
            described.append(_described([plan[i] for i in pool]))
            flat = [_flattened(plan[i], stacks[i]) for i in pool]
            given.append(jax.tree.map(lambda *x: jnp.concatenate(x), *flat))
    results = {}
    for pool, found in zip(pools, function(described, given), strict=True):
        if len(pool) == 1:
            results[pool[0]] = found
            continue
        start = 0
        for i in pool:
            stop = start + _count(plan[i])
            own = _restored(plan[i], {name: x[start:stop] for name, x in found.items()})
            results[i] = {
                n: sharded_like(x, model_matrix(stacks[i])) if n in MATRICES else x
                for n, x in own.items()
            }
            start = stop
    return [results[i] for i in range(len(plan))]
