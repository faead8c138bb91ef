"""Format 1 of the states of `recipe` and `scale_by_whitened_msign`.

Its whiteners were whole (in, in) matrices in a `PerMatrixState`. Its clip had a `SpectralState`,
with arrays for each parameter, which a `LedgerState` packs together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._engine import WHITENER, pieces, sharding
from optax_mup._linalg.whiten import block_side
from optax_mup._rules import packing
from optax_mup._rules.states import LedgerState, SpectralState
from optax_mup._spec import ParamSpec


def whitener_names(prefix: str, spec: ParamSpec) -> list[str]:
    """Where a leaf's whiteners were, one name for each run of equal pieces."""
    name, runs = "/".join(filter(None, (prefix, "inner_states", spec.path))), pieces.runs(spec)
    return [name] if len(runs) == 1 else [f"{name}/{run.number}" for run in runs]


def _mapped(spec: ParamSpec, fresh: Array) -> tuple[int, ...]:
    """The axes that `vmap` has put in front, as for an ensemble."""
    return fresh.shape[: fresh.ndim - len(spec.shape)]


def whitener_shapes(spec: ParamSpec, fresh: Array) -> list[tuple[int, ...] | None]:
    """None for the pieces that had no whitener."""

    def shape(run: pieces.Run) -> tuple[int, ...] | None:
        (inputs, outputs), counts = run.shape, (run.count,) * (len(spec.pieces) > 1)
        had_one = inputs <= min(12 * outputs, 2**14)
        return (
            (*_mapped(spec, fresh), *spec.stack_shape, *counts, inputs, inputs) if had_one else None
        )

    return list(map(shape, pieces.runs(spec)))


def _in_blocks(spec: ParamSpec, old: Sequence[Array | None], fresh: Array) -> Array:
    order = pieces.order(spec, WHITENER, 1 + fresh.ndim)
    stack, batches = fresh[None].transpose(order), []
    for run, whole in zip(pieces.runs(spec), old, strict=True):
        new = pieces.cut(spec, run, WHITENER, stack)
        if whole is not None:
            _, rows, columns = new.shape
            side, whole = block_side(rows, columns), whole.reshape(-1, rows, rows)
            blocks = (whole[:, i : i + side, i : i + side] for i in range(0, rows, side))
            padded = [jnp.pad(x, ((0, 0), (0, 0), (0, columns - x.shape[2]))) for x in blocks]
            new = jnp.concatenate(padded, 1).astype(fresh.dtype)
        batches.append(new)
    joined = pieces.join(spec, WHITENER, batches, (1, *spec.stack_shape))
    return joined.transpose(np.argsort(order).tolist())[0]


def whitener(spec: ParamSpec, old: Sequence[Array | None], fresh: Array) -> Array:
    """The diagonal blocks of the old whiteners, laid out and sharded like the `fresh` one."""
    convert, placed = functools.partial(_in_blocks, spec), jax.typeof(fresh).sharding
    for _ in _mapped(spec, fresh):
        convert = jax.vmap(convert)
    if placed.mesh.explicit_axes:
        convert = sharding.on_auto_axes(convert, placed.mesh, placed.spec)
    return jax.jit(convert, out_shardings=fresh.sharding if fresh.committed else None)(old, fresh)


def ledger(fresh: LedgerState, take: Callable[[str, str, tuple[int, ...]], Any]) -> LedgerState:
    """`take` gives a saved array by field, path and shape. The ceilings stay the `fresh` ones."""
    index, mapped, names = packing.read(fresh), fresh.count.shape, SpectralState._fields[1:]
    rows = packing.unpack(fresh)
    for path, shapes in index.items():
        for name in names:
            old = take(name, path, (*mapped, *shapes.get(name, ())))
            # One that is committed to a single device could not meet the params' mesh.
            rows[path][name] = jax.device_get(old)
    pack = functools.partial(packing.pack, index=index)
    for _ in mapped:
        pack = jax.vmap(pack)
    return fresh._replace(count=take("count", "", mapped), **pack(rows))
