"""Joins stacks of one matrix shape, wide with tall, before they are assigned to devices.

A stack is padded to a multiple of the devices. Six stacks of 32 layers would each be padded to 256
devices, and every device would work on six matrices, most of them zeros.
"""

import collections
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optax_mup._engine import pieces
from optax_mup._engine.devices import Stack, StackAxis
from optax_mup._engine.job import MATRICES, STATE, Fields, like, signature
from optax_mup._engine.sharding import sharded_like
from optax_mup._spec import ParamSpec


def _count(stack: Stack) -> int:
    return math.prod(axis.length for axis in stack.axes)


def _pools(plan: Sequence[Stack], stacks: Sequence[Fields], devices: int) -> list[list[int]]:
    """The indices of the stacks in each pool. Most pools are one stack, left as it is."""
    kinds, pools = collections.defaultdict(list), []
    for i, (stack, fields) in enumerate(zip(plan, stacks, strict=True)):
        placed = any(axis.held or axis.experts for axis in stack.axes)
        # Cutting pieces, or merging axes that are already sharded, would move data twice.
        if placed or len(stack.spec.pieces) > 1 or _count(stack) % devices == 0:
            pools.append([i])
        else:
            kinds[
                stack.rule, stack.runs[0].oriented_shape, signature(fields, len(stack.axes))
            ].append(i)
    for same in kinds.values():
        counts = [_count(plan[i]) for i in same]
        saves = math.ceil(sum(counts) / devices) < sum(math.ceil(n / devices) for n in counts)
        pools += [same] if saves else [[i] for i in same]
    return pools


def _described(same: Sequence[Stack]) -> Stack:
    rows, columns = same[0].runs[0].oriented_shape
    spec = ParamSpec("", (rows, columns), "hidden", (0,), (1,), (), (rows,), (columns,))
    return Stack(same[0].rule, spec, (StackAxis(sum(map(_count, same))),))


def _flattened(stack: Stack, fields: Fields) -> Fields:
    (run,) = stack.runs
    flat = {run.oriented(n): pieces.cut(stack.spec, run, n, x) for n, x in fields.items()}
    # A pool is a stack with one run of pieces.
    flat |= {STATE: (flat[STATE],)} if STATE in flat else {}
    return pieces.flip(flat) if run.flipped else flat


def _restored(stack: Stack, fields: Fields) -> Fields:
    (run,) = stack.runs
    leading = tuple(axis.length for axis in stack.axes)
    flat = pieces.flip(fields) if run.flipped else fields
    return {
        run.oriented(n): pieces.join(stack.spec, n, x if n == STATE else [x], leading)
        for n, x in flat.items()
    }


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
            own = _restored(plan[i], jax.tree.map(operator.itemgetter(slice(start, stop)), found))
            results[i] = {
                n: sharded_like(x, like(stacks[i], n)) if n in MATRICES else x
                for n, x in own.items()
            }
            start = stop
    return [results[i] for i in range(len(plan))]
