"""Measures the ceiling that the weights set on each head's attention logits, for any input.

`_spec/heads.py` says which parameters make a query or a key, and `_linalg/logits.py` has the bound.
"""

import collections
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_mup._engine import sharding
from optax_mup._linalg import logits
from optax_mup._linalg.products import working_dtype
from optax_mup._spec.heads import Heads, Side, Window
from optax_mup._trees import Arrays


def _kind(heads: Heads) -> Heads:
    """The same for attentions that differ only in where their parameters are."""

    def plain(side: Side) -> Side:
        return side._replace(**{n: x._replace(path="", starts=()) for n, x in side.windows.items()})

    return heads._replace(name="", sides=tuple(map(plain, heads.sides)))


def in_groups(every: Sequence[Heads]) -> list[list[Heads]]:
    """Alike layers are worked on as one batch, which saves kernels."""
    groups = collections.defaultdict(list)
    for heads in every:
        groups[_kind(heads)].append(heads)
    return list(groups.values())


def _gram(sides: Sequence[Side], size: int, arrays: Mapping[str, Array], dtype: jnp.dtype) -> Array:
    """Of each set of logits: (attentions, layers, heads, size, size)."""
    side = sides[0]

    def values(windows: Sequence[Window]) -> Array:
        x = jnp.stack([window.of(arrays[window.path]) for window in windows]).astype(dtype)
        return windows[0].multiplier * (x + windows[0].offset)

    found = {name: values([own.windows[name] for own in sides]) for name in side.windows}
    # Otherwise XLA would shard the vectors' updates as it does the matrix.
    mesh = sharding.mesh_of(arrays.values())
    found |= {name: sharding.pin(x, mesh) for name, x in found.items() if name != "matrix"}
    gain, centre = found.get("gain", jnp.ones((1,) * 5, dtype)), found.get("shift")
    if (matrix := found.get("matrix")) is None:
        gram = gain * gain * jnp.eye(size, dtype=dtype)
    else:
        a = gain * matrix
        gram = jnp.einsum("...ia,...ib->...ab", a, a, precision=lax.Precision.HIGHEST)
        centre = None if centre is None else jnp.sum(centre * matrix, -2, keepdims=True)
        if "bias" in found:
            centre = found["bias"] if centre is None else centre + found["bias"]
    gram *= side.inputs * side.rms**2
    if centre is not None:
        gram = logits.shifted(gram, centre[..., 0, :] * jnp.ones(size, dtype))
    in_order = gram.shape[2] == 1 or side.heads == tuple(range(gram.shape[2]))
    return gram if in_order else gram[:, :, np.array(side.heads)]


@functools.partial(jax.jit, static_argnums=0)
def _ceilings(group: tuple[Heads, ...], arrays: Arrays) -> Array:
    first = group[0]
    dtype = working_dtype(jnp.result_type(jnp.float32, *arrays.values()))
    grams = (_gram([x.sides[i] for x in group], first.size, arrays, dtype) for i in (0, 1))
    query, key = jnp.broadcast_arrays(*grams)
    found = first.multiplier * logits.largest_product(query, key, first.rotary)
    return jnp.broadcast_to(found, (len(group), first.layers, len(first.sides[0].heads)))


def ceilings(group: Sequence[Heads], arrays: Mapping[str, Array]) -> Array:
    """No logit of these attentions can be larger in magnitude: (attentions, layers, heads)."""
    used = lax.stop_gradient({x.path: arrays[x.path] for heads in group for x in heads.windows})
    measure, mesh = functools.partial(_ceilings, tuple(group)), sharding.mesh_of(used.values())
    return (sharding.on_auto_axes(measure, mesh, jax.P()) if mesh.explicit_axes else measure)(used)
