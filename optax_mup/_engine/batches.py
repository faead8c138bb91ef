"""Runs matrix rules over the stacks that one device holds.

Matrices of one shape share one batch, so launches and compile time grow with the number of shapes
and not of leaves.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._engine import pieces
from optax_mup._engine.devices import Stack
from optax_mup._engine.job import (
    STATE,
    WHITENER,
    Fields,
    MatrixRule,
    main_matrix,
    map_fields,
    signature,
    state_bytes,
)
from optax_mup._linalg.products import working_dtype
from optax_mup._linalg.routes import Route

Shape = tuple[int, int]

# How many bytes of matrices a rule works on at once. A CPU is fastest while they stay in its cache,
# and an accelerator with few, large launches.
CPU_CHUNK = 2**21
ACCELERATOR_CHUNK = 2**29
# On a CPU, matrices of this many bytes run one by one: it is as fast, and compiles sooner.
_CPU_ALONE = 2**16
# Wide matrices of this many entries get their own batch, which costs less than transposing them.
_DEAR_TO_TRANSPOSE = 2**17
# A rule's `padding` on an accelerator, where a batch's launches cost about as much as this.
_ACCELERATOR_PADDING = 2**30


class _Member(NamedTuple):
    """One stack's part of a batch: a run of equal pieces. Its matrices are still (in, out)."""

    rule: MatrixRule
    fields: Fields
    # The shape in which the rule gets them, which is the transpose's if they are `wide`.
    shape: Shape
    wide: bool

    @property
    def size(self) -> int:
        return len(main_matrix(self.fields))


def _in_chunks(
    function: Callable[[Fields], Fields], batch: Fields, cpu: bool, unbatched_on_cpu: bool
) -> Fields:
    """`vmap(function)(batch)`, on one chunk at a time."""
    matrices = main_matrix(batch)
    count, each = len(matrices), matrices[0].size * working_dtype(matrices.dtype).itemsize
    each = max(each, state_bytes(batch) // count)
    alone = unbatched_on_cpu or each >= _CPU_ALONE
    budget = ACCELERATOR_CHUNK if not cpu else each if alone else CPU_CHUNK
    chunks = math.ceil(count / max(budget // each, 1))
    size = math.ceil(count / chunks)

    @jax.jit
    def on_chunk(chunk: Fields) -> Fields:
        if size > 1:
            found = jax.vmap(function)(chunk)
        else:
            # Not `vmap`, under which a while loop copies all that it carries at every iteration.
            found = jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], chunk)))
        if chunks > 1 and "update" in found.keys() & chunk.keys():
            # With its input's dtype, the result can overwrite that input.
            found["update"] = found["update"].astype(chunk["update"].dtype)
        return found

    if chunks == 1:
        return on_chunk(batch)

    def take(fields: Fields, start: Array | int) -> Fields:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), fields)

    like = jax.eval_shape(lambda batch: on_chunk(take(batch, 0)), batch)
    # These results overwrite their inputs, which saves a second copy of the batch.
    both = like.keys() & batch.keys() & {"update", WHITENER, STATE}
    reused = {n for n in both if signature({n: like[n]}, 1) == signature({n: batch[n]}, 1)}

    def step(i: Array, results: Fields) -> Fields:
        # Where the size does not divide the count, the last chunk overlaps the one before it.
        start = jnp.minimum(i * size, count - size)
        found = on_chunk(take(batch | {name: results[name] for name in reused}, start))
        if reused and count % size:
            # The overlap's inputs are already overwritten, so its earlier results are kept.
            new = start + jnp.arange(size, dtype=start.dtype) >= i * size
            found = jax.vmap(lambda new, *both: jax.tree.map(lambda *x: jnp.where(new, *x), *both))(
                new, found, take(results, start)
            )
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, found)

    blank = jax.tree.map(lambda x: jnp.zeros_like(matrices, x.dtype, (count, *x.shape[1:])), like)
    results = blank | {name: batch[name] for name in reused}
    return lax.fori_loop(0, chunks, step, results)


def _resized(fields: Fields, shape: Shape, wide: bool) -> Fields:
    """Padded with zeros, or cropped, to the tall `shape`. The matrices may be `wide`."""
    sides = dict.fromkeys(("weight", "update"), shape[::-1] if wide else shape) | {
        "u": shape[:1],
        "v": shape[1:],
    }

    def resized(name: str, x: Array) -> Array:
        if name not in sides or x.shape[1 : 1 + len(sides[name])] == sides[name]:
            return x
        widths = [(0, n - own, 0) for n, own in zip(sides[name], x.shape[1:], strict=True)]
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths])

    return map_fields(resized, fields)


def _run_batch(
    route: Route | None, members: Sequence[_Member], shape: Shape, shared: Fields
) -> list[Fields]:
    """Pads the members to `shape`, runs their rule on all at once, and returns each one's part."""
    rule = members[0].rule

    def turned(fields: Fields, turn: bool) -> Fields:
        return pieces.flip(fields) if turn else fields

    # If all members are wide, they are transposed a chunk at a time, which is far cheaper.
    wide = all(member.wide for member in members)
    turn = wide and not rule.either_way

    def function(fields: Fields) -> Fields:
        own = {} if route is None else {"route": route.for_dtype(main_matrix(fields).dtype)}
        return turned(rule.function(*rule.options, **own, **turned(fields, turn) | shared), turn)

    each = [_resized(turned(m.fields, m.wide != wide), shape, wide) for m in members]
    batch = jax.tree.map(lambda *x: jnp.concatenate(x), *each)
    if route is None:
        found = jax.vmap(function)(batch)
    else:
        found = _in_chunks(function, batch, route.cpu, rule.unbatched_on_cpu)
    results, start = [], 0
    for member in members:
        own = jax.tree.map(operator.itemgetter(slice(start, start + member.size)), found)
        results.append(turned(_resized(own, member.shape, wide), member.wide != wide))
        start += member.size
    return results


def _padded_shapes(members: Iterable[_Member], allowance: int) -> dict[Shape, Shape]:
    """For each shape, the one that it is padded to, if that wastes at most `allowance`."""
    counts = collections.Counter()
    for member in members:
        counts[member.shape] += member.size

    def work(shape: Shape) -> int:
        return shape[0] * shape[1] ** 2

    joins: dict[Shape, Shape] = {}
    for shape in sorted(counts, key=work, reverse=True):
        hosts = [
            host
            for host in joins.values()
            if host[0] >= shape[0] and host[1] >= shape[1] > 1
            if counts[shape] * (work(host) - work(shape)) <= allowance
        ]
        joins[shape] = min(hosts, key=work, default=shape)
    return joins


def _kind(route: Route, member: _Member) -> Hashable:
    """What the members of one batch share, apart from their shape."""
    dear = math.prod(member.shape) >= _DEAR_TO_TRANSPOSE and (route.cpu or member.rule.either_way)
    return member.rule, signature(member.fields, 1), member.wide and dear


def _batches(route: Route | None, members: Sequence[_Member]) -> list[tuple[Shape, list[int]]]:
    """Each batch's shape, and the indices of its members."""
    if route is None:
        return [(member.shape, [i]) for i, member in enumerate(members)]
    kinds, batches = collections.defaultdict(list), collections.defaultdict(list)
    for i, member in enumerate(members):
        kinds[_kind(route, member)].append(i)
    for kind, same in kinds.items():
        padding = members[same[0]].rule.padding
        allowance = 0 if padding is None else padding if route.cpu else _ACCELERATOR_PADDING
        joins = _padded_shapes((members[i] for i in same), allowance)
        for i in same:
            batches[kind, joins[members[i].shape]].append(i)
    return [(shape, indices) for (_, shape), indices in batches.items()]


def run_rules(
    route: Route | None,
    plan: Sequence[Stack],
    stacks: Sequence[Fields],
    shared: Fields,
) -> list[Fields]:
    """The results for each stack.

    `route` is None for closed forms. Their stacks may be sharded, so each runs by itself.
    """
    members = []
    for stack, fields in zip(plan, stacks, strict=True):
        for run in stack.runs:
            own = {run.oriented(n): pieces.cut(stack.spec, run, n, x) for n, x in fields.items()}
            members.append(_Member(stack.rule, own, run.oriented_shape, run.flipped))

    found = {}
    for shape, indices in _batches(route, members):
        results = _run_batch(route, [members[i] for i in indices], shape, shared)
        found |= zip(indices, results, strict=True)

    results, in_order = [], (found[i] for i in range(len(members)))
    for stack, fields in zip(plan, stacks, strict=True):
        leading = main_matrix(fields).shape[: len(stack.axes)]
        own = [{run.oriented(n): x for n, x in next(in_order).items()} for run in stack.runs]
        results.append(
            {n: pieces.join(stack.spec, n, [x[n] for x in own], leading) for n in own[0]}
        )
    return results
