"""Joins stacks of one matrix shape or its transpose into pools, before they go to the devices.

A stack is padded to a multiple of the devices. Six stacks of 32 layers would each be padded to 256
devices, and every device would work on six matrices, most of them zeros.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._engine import pieces
from optax_mup._engine.devices import Stack, StackAxis
from optax_mup._engine.job import (
    MATRICES,
    STATE,
    WHITENER,
    Fields,
    MatrixRule,
    like,
    main_matrix,
    signature,
)
from optax_mup._engine.sharding import sharded_like
from optax_mup._spec import ParamSpec


def _count(stack: Stack) -> int:
    return math.prod(axis.length for axis in stack.axes)


def _shape(stack: Stack) -> tuple[int, int]:
    return stack.runs[0].oriented_shape


def _whitener_columns(stack: Stack, fields: Fields) -> int:
    return fields[WHITENER].size // (_count(stack) * stack.runs[0].shape[0])


def _more_columns(stack: Stack, fields: Fields) -> int:
    """How many more columns than its matrix a stack's whitener has."""
    if WHITENER not in fields:
        return 0
    return max(_whitener_columns(stack, fields) - stack.runs[0].shape[1], 0)


def _pools(plan: Sequence[Stack], stacks: Sequence[Fields], devices: int) -> list[list[int]]:
    """The indices of the stacks in each pool. Most pools are one stack, left as it is."""
    kinds, pools = collections.defaultdict(list), []
    for i, (stack, fields) in enumerate(zip(plan, stacks, strict=True)):
        placed = any(axis.held or axis.experts for axis in stack.axes)
        # Cutting pieces, or merging axes that are already sharded, would move data twice.
        if placed or len(stack.spec.pieces) > 1 or _count(stack) % devices == 0:
            pools.append([i])
        else:
            others = {name: x for name, x in fields.items() if name != WHITENER}
            more = _more_columns(stack, fields)
            # Wide and tall matrices would give a state or a wider whitener different shapes.
            may_mix = stack.rule.sided and not (stack.rule.stateful or more)
            sides = sorted(_shape(stack)) if may_mix else _shape(stack)
            kinds[stack.rule, *sides, more, signature(others, len(stack.axes))].append(i)
    for kind in kinds.values():
        # A sided rule has one program for wide matrices and one for tall, and a device with both
        # kinds would run both on all. So they mix only if each device gets a single matrix.
        few = sum(_count(plan[i]) for i in kind) <= devices
        facing = collections.defaultdict(list)
        for i in kind:
            facing[few or _shape(plan[i])].append(i)
        for same in facing.values():
            counts = [_count(plan[i]) for i in same]
            saves = math.ceil(sum(counts) / devices) < sum(math.ceil(n / devices) for n in counts)
            pools += [same] if saves else [[i] for i in same]
    return pools


def _each_its_way(rule: MatrixRule, wide: Array, **fields: Any) -> Fields:
    """Runs a sided rule in a mixed pool. A `wide` matrix is transposed back for it."""
    function = functools.partial(rule.function, *rule.options)

    def as_wide() -> Fields:
        return pieces.flip(function(**pieces.flip(fields)))

    return lax.cond(wide, as_wide, lambda: function(**fields))


def _is_mixed(pool: Sequence[Stack]) -> bool:
    return len(set(map(_shape, pool))) > 1


def _turned(pool: Sequence[Stack]) -> list[bool]:
    """Which stacks are transposed to join the pool."""
    if _is_mixed(pool):
        return [rows < columns for rows, columns in map(_shape, pool)]
    return [stack.runs[0].flipped for stack in pool]


def _joined(pool: Sequence[Stack], stacks: Sequence[Fields]) -> tuple[Stack, Fields]:
    """The pool as one stack of plain matrices. `_restored` takes a member's results out of it."""
    flat = []
    for stack, fields, turned in zip(pool, stacks, _turned(pool), strict=True):
        (run,) = stack.runs
        own = {run.oriented(n): pieces.cut(stack.spec, run, n, x) for n, x in fields.items()}
        # A stack's state is a tuple with an entry for each run of pieces, and a pool has one run.
        own |= {STATE: (own[STATE],)} if STATE in own else {}
        if WHITENER in own:
            spare = max(run.shape[1] - own[WHITENER].shape[2], 0)
            own[WHITENER] = jnp.pad(own[WHITENER], ((0, 0), (0, 0), (0, spare)))
        own |= {"wide": jnp.full(_count(stack), turned)} if _is_mixed(pool) else {}
        flat.append(pieces.flip(own) if turned else own)
    joined, rule = jax.tree.map(lambda *x: jnp.concatenate(x), *flat), pool[0].rule
    count, rows, columns = main_matrix(joined).shape
    spec = ParamSpec("", (rows, columns), "hidden", (0,), (1,), (), (rows,), (columns,))
    rule = rule._replace(function=_each_its_way, options=(rule,)) if _is_mixed(pool) else rule
    return Stack(rule, spec, (StackAxis(count),)), joined


def _restored(stack: Stack, given: Fields, found: Fields, turned: bool) -> Fields:
    (run,) = stack.runs
    leading = tuple(axis.length for axis in stack.axes)
    flat = pieces.flip(found) if turned else found
    if WHITENER in flat:
        flat = flat | {WHITENER: flat[WHITENER][..., : _whitener_columns(stack, given)]}
    own = {
        run.oriented(n): pieces.join(stack.spec, n, x if n == STATE else [x], leading)
        for n, x in flat.items()
    }
    return {n: sharded_like(x, like(given, n)) if n in MATRICES else x for n, x in own.items()}


def pooled(
    function: Callable[[list[Stack], list[Fields]], list[Fields]],
    devices: int,
    plan: Sequence[Stack],
    stacks: Sequence[Fields],
) -> list[Fields]:
    """`function(plan, stacks)`, run on pools in place of the stacks that would be padded."""
    pools, described, given = _pools(plan, stacks, devices), [], []
    for pool in pools:
        members = [plan[i] for i in pool], [stacks[i] for i in pool]
        stack, fields = _joined(*members) if len(pool) > 1 else (plan[pool[0]], stacks[pool[0]])
        described.append(stack)
        given.append(fields)
    results = {}
    for pool, found in zip(pools, function(described, given), strict=True):
        if len(pool) == 1:
            results[pool[0]] = found
            continue
        start = 0
        for i, turned in zip(pool, _turned([plan[i] for i in pool]), strict=True):
            stop = start + _count(plan[i])
            own = jax.tree.map(operator.itemgetter(slice(start, stop)), found)
            results[i], start = _restored(plan[i], stacks[i], own, turned), stop
    return [results[i] for i in range(len(plan))]
