"""Runs functions of one matrix over the stacks that a device holds.

Matrices of one shape share one loop, so compile time grows with the number of shapes and not of
leaves. `pieces` says what a kernel takes and returns.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_mup._layout import pieces
from optax_mup._layout.leaf import Leaf
from optax_mup._layout.pieces import MATRICES, Fields

# How many bytes of matrices a kernel works on at once. A CPU is fastest while they stay in its
# cache, and an accelerator with few, large launches.
_CPU_CHUNK = 2**21
_ACCELERATOR_CHUNK = 2**28
# From this many entries, wide matrices get a loop of their own and do not join the tall ones.
_DEAR_TO_TRANSPOSE = 2**17


class Kernel(NamedTuple):
    """A function with its static options. Unlike a closure, it lets `jit` reuse its work."""

    function: Callable[..., Fields]
    options: tuple[Any, ...] = ()
    # It only sums and scales, which works as well on a sharded matrix as on a whole one.
    entrywise: bool = False
    # It takes wide matrices too, so none has to be transposed for it.
    either_way: bool = False


def _in_chunks(function: Callable[[Fields], Fields], batch: Fields) -> Fields:
    matrices = pieces.model_matrix(batch)
    count, each = len(matrices), matrices.nbytes // len(matrices)
    budget = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    size = max(n for n in range(1, count + 1) if count % n == 0 and (n == 1 or n * each <= budget))
    if size == count:
        return jax.vmap(function)(batch)
    # Under `vmap`, a loop that ends on the data copies its whole state at every turn.
    inner, function = ((), function) if size == 1 else ((size,), jax.vmap(function))
    chunks = {name: x.reshape(-1, *inner, *x.shape[1:]) for name, x in batch.items()}
    # Each update overwrites its input, which saves a second copy of the batch.
    updates = {name: chunks.pop(name) for name in chunks.keys() & {"update"}}

    def step(updates: Fields, given: tuple[Array, Fields]) -> tuple[Fields, Fields]:
        i, fields = given
        found = function(fields | {name: x[i] for name, x in updates.items()})
        return {name: x.at[i].set(found.pop(name)) for name, x in updates.items()}, found

    updates, found = lax.scan(step, updates, (jnp.arange(count // size), chunks))
    return {
        name: x.reshape(count, *x.shape[1 + len(inner) :]) for name, x in (found | updates).items()
    }


def _run_together(
    kernel: Kernel, shared: Fields, members: Sequence[tuple[bool, Fields]], chunked: bool
) -> list[Fields]:
    """Each member is a batch, and whether its matrices must be transposed for the kernel."""

    def turned(fields: Fields, flipped: bool) -> Fields:
        return pieces.flip(fields) if flipped else fields

    # Transposing one chunk at a time is far cheaper, but needs members that all face one way.
    late = all(flipped for flipped, _ in members)

    def function(fields: Fields) -> Fields:
        turn = late and not kernel.either_way
        return turned(kernel.function(*kernel.options, **turned(fields, turn), **shared), turn)

    batches = [turned(batch, flipped != late) for flipped, batch in members]
    batch = jax.tree.map(lambda *x: jnp.concatenate(x), *batches)
    found = _in_chunks(function, batch) if chunked else jax.vmap(function)(batch)
    results, start = [], 0
    for flipped, batch in members:
        stop = start + len(next(iter(batch.values())))
        results.append(turned({name: x[start:stop] for name, x in found.items()}, flipped != late))
        start = stop
    return results


def run_kernels(
    plan: Sequence[tuple[Kernel, Leaf]], stacks: Sequence[Fields], shared: Fields, local: bool
) -> list[Fields]:
    """The results for each stack. Those that are not `local` may be sharded, so are kept apart."""
    groups = collections.defaultdict(dict)
    for index, ((kernel, leaf), stack) in enumerate(zip(plan, stacks, strict=True)):
        for position, run in enumerate(pieces.runs(leaf)):
            batch = {run.facing(name): pieces.cut(leaf, run, name, x) for name, x in stack.items()}
            signature = tuple(
                (name, x.dtype, x.shape[:0:-1] if run.flipped and name in MATRICES else x.shape[1:])
                for name, x in sorted(batch.items())
            )
            facing = run.flipped and math.prod(run.shape) >= _DEAR_TO_TRANSPOSE
            group = (kernel, signature, facing, None if local else index)
            groups[group][index, position] = (run.flipped, batch)

    found = {}
    for (kernel, *_), members in groups.items():
        found |= zip(
            members, _run_together(kernel, shared, [*members.values()], local), strict=True
        )

    results = []
    for index, ((_, leaf), stack) in enumerate(zip(plan, stacks, strict=True)):
        leading = next(iter(stack.values())).shape[: 1 + len(leaf.stack_axes)]
        batches = [
            {run.facing(name): x for name, x in found[index, position].items()}
            for position, run in enumerate(pieces.runs(leaf))
        ]
        results.append(
            {
                name: pieces.join(leaf, name, [b[name] for b in batches], leading)
                for name in batches[0]
            }
        )
    return results
