"""Runs a function of one matrix on every slice and piece of many parameters.

Matrices of one shape go through one `vmap`, so compile time grows with the number of shapes and not
of leaves. A kernel takes and returns named fields:

- `weight` and `update` are matrices. A hidden one arrives tall or square. Those of the other roles
  arrive with one block in each row.
- `u` and `v` are singular vectors of the long and the short side. In a leaf's own fields they are
  those of the in and the out side, with the vectors of its pieces laid end to end.
- Any other field is one number for each matrix.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._layout.leaf import Leaf
from optax_mup._linalg import products

Fields = dict[str, Array]

_MATRICES = ("weight", "update")
_OTHER_SIDE = {"u": "v", "v": "u"}


class Kernel(NamedTuple):
    """A function with its static options. Unlike a closure, it lets `jit` reuse its work."""

    function: Callable[..., Fields]
    options: tuple[Any, ...] = ()


class Job(NamedTuple):
    kernel: Kernel
    leaf: Leaf
    fields: dict[str, Any]


class _Run(NamedTuple):
    """Neighbouring pieces of one size, and where each kind of field holds them."""

    pieces: slice
    rows: slice
    columns: slice
    u: slice
    v: slice
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    shape: tuple[int, int]
    flipped: bool


def _runs(leaf: Leaf) -> list[_Run]:
    runs, piece, u, v = [], 0, 0, 0
    for (rows, columns), same in itertools.groupby(
        itertools.product(leaf.in_sizes, leaf.out_sizes)
    ):
        count = len(list(same))
        u_span, v_span = slice(u, u + count * rows), slice(v, v + count * columns)
        runs.append(
            _Run(
                slice(piece, piece + count),
                u_span if len(leaf.in_sizes) > 1 else slice(None),
                v_span if len(leaf.out_sizes) > 1 else slice(None),
                u_span,
                v_span,
                count,
                (rows, columns),
                rows < columns if leaf.hidden else leaf.blocks_along_out,
            )
        )
        piece, u, v = piece + count, u_span.stop, v_span.stop
    return runs


def _order(leaf: Leaf) -> tuple[int, ...]:
    return leaf.stack_axes + leaf.in_axes + leaf.out_axes


def _gather(leaf: Leaf, run: _Run, name: str, x: Array) -> Array:
    """One run of a leaf's field, with a single leading batch axis."""
    slices = math.prod(leaf.stack_shape)
    rows, columns = run.shape
    if name in _MATRICES:
        x = x.transpose(_order(leaf)).reshape(slices, sum(leaf.in_sizes), sum(leaf.out_sizes))
        x = x[:, run.rows, run.columns]
        if len(leaf.out_sizes) > 1:
            x = x.reshape(slices, rows, run.count, columns).swapaxes(1, 2)
        x = x.reshape(-1, rows, columns)
        return x.mT if run.flipped else x
    if name in _OTHER_SIDE:
        x = x.reshape(slices, *x.shape[len(leaf.stack_shape) :])[:, getattr(run, name)]
        return x.reshape(slices * run.count, -1, *x.shape[2:])
    return jnp.broadcast_to(x, leaf.norm_shape).reshape(slices, -1)[:, run.pieces].ravel()


def _scatter(leaf: Leaf, name: str, batches: Sequence[Array]) -> Array:
    """The inverse of `_gather`, from the batches of all of a leaf's runs."""
    slices = math.prod(leaf.stack_shape)
    if name in _MATRICES:
        parts, across = [], len(leaf.out_sizes) > 1
        for run, x in zip(_runs(leaf), batches, strict=True):
            x = (x.mT if run.flipped else x).reshape(slices, run.count, *run.shape)
            rows, columns = run.shape
            parts.append(
                x.swapaxes(1, 2).reshape(slices, rows, -1)
                if across
                else x.reshape(slices, -1, columns)
            )
        x = jnp.concatenate(parts, axis=2 if across else 1)
        return x.reshape([leaf.shape[a] for a in _order(leaf)]).transpose(np.argsort(_order(leaf)))
    if name in _OTHER_SIDE:
        x = jnp.concatenate([x.reshape(slices, -1, *x.shape[2:]) for x in batches], axis=1)
        return x.reshape(*leaf.stack_shape, *x.shape[1:])
    return jnp.concatenate([x.reshape(slices, -1) for x in batches], axis=1).reshape(
        leaf.norm_shape
    )


def _facing(run: _Run, name: str) -> str:
    return _OTHER_SIDE.get(name, name) if run.flipped else name


@functools.partial(jax.jit, static_argnames="plan")
def _run_plan(
    plan: tuple[tuple[Kernel, Leaf], ...], inputs: list[Fields], shared: Fields
) -> list[Fields]:
    groups = collections.defaultdict(list)
    for index, ((kernel, leaf), fields) in enumerate(zip(plan, inputs, strict=True)):
        dtype = products.working_dtype(fields.get("weight", fields.get("update")).dtype)  # pyright: ignore[reportOptionalMemberAccess]
        for position, run in enumerate(_runs(leaf)):
            batch = {
                _facing(run, name): _gather(leaf, run, name, jnp.asarray(x, dtype))
                for name, x in fields.items()
            }
            signature = tuple((name, x.shape[1:]) for name, x in sorted(batch.items()))
            groups[kernel, dtype, signature].append((index, position, run, batch))

    found = [collections.defaultdict(dict) for _ in plan]
    for (kernel, _, _), members in groups.items():
        batches = [batch for *_, batch in members]
        function = functools.partial(kernel.function, *kernel.options, **shared)
        results = jax.vmap(function)(**jax.tree.map(lambda *x: jnp.concatenate(x), *batches))
        start = 0
        for index, position, run, batch in members:
            stop = start + len(next(iter(batch.values())))
            for name, x in results.items():
                found[index][_facing(run, name)][position] = x[start:stop]
            start = stop
    return [
        {name: _scatter(leaf, name, [x[p] for p in sorted(x)]) for name, x in fields.items()}
        for (_, leaf), fields in zip(plan, found, strict=True)
    ]


def _refuse_shards(job: Job) -> None:
    """Inside `shard_map` a leaf is one shard, whose norm and sign say nothing of the matrix's."""
    for name in set(_MATRICES) & set(job.fields):
        kind = jax.typeof(job.fields[name])
        manual = getattr(kind, "manual_axis_type", None)
        if varying := (manual.varying if manual else getattr(kind, "vma", None)):
            raise ValueError(
                f"The {name} of {job.leaf.path!r} differs over the mesh axes {sorted(varying)} "
                "inside `shard_map`, so each device would treat its own part as the whole matrix. "
                "Call the optimizer outside `shard_map`, or on replicated params and gradients."
            )


def run_jobs(jobs: Sequence[Job], **shared: Array) -> dict[str, Fields]:
    """Each job's result by path, in float32 or float64. Every kernel also gets `shared`."""
    for job in jobs:
        _refuse_shards(job)
    plan = tuple((job.kernel, job.leaf) for job in jobs)
    results = _run_plan(plan, [job.fields for job in jobs], shared)
    return {job.leaf.path: result for job, result in zip(jobs, results, strict=True)}


def per_piece(leaf: Leaf, quantity: str) -> np.ndarray:
    """An attribute of the leaf's pieces, in a shape that broadcasts to `leaf.norm_shape`."""
    return np.squeeze([getattr(piece, quantity) for piece in leaf.pieces])
