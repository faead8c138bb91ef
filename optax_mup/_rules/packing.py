"""Keeps the small arrays of the recipe's clip end to end, in one array for each quantity.

XLA's time and memory grow as the square of the number of arrays that a program returns, and six
more for each parameter would treble that number. Checkpoints depend on the order and the shapes.
"""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_mup._engine import Fields, pieces
from optax_mup._linalg.workarounds import concatenate_unfused
from optax_mup._rules.flat import Model
from optax_mup._rules.states import LedgerState, Shapes, no_entry
from optax_mup._spec import ParamSpec
from optax_mup._trees import Flat, path_of

QUANTITIES = ("bound", "norm", "u", "v", "ceiling", "fingerprint")
# The shape of each quantity that a parameter has, by path, in the order of packing.
Index = dict[str, dict[str, tuple[int, ...]]]


def shapes_of(spec: ParamSpec) -> dict[str, tuple[int, ...]]:
    shapes = {"bound": spec.norm_shape, "norm": spec.norm_shape}
    if not spec.hidden:
        return shapes
    last, stack = pieces.runs(spec)[-1], spec.stack_shape
    vectors = {"u": (*stack, last.u.stop), "v": (*stack, last.v.stop)}
    return shapes | vectors | {"ceiling": spec.norm_shape, "fingerprint": ()}


def _in_order(index: Index) -> Index:
    """Sorted by shapes and then by reversed path, which puts the layers' like matrices together."""
    paths = sorted(index, key=lambda path: (list(index[path].values()), path.split("/")[::-1]))
    return {path: index[path] for path in paths}


def index_of(specs: Sequence[ParamSpec]) -> Index:
    return _in_order({spec.path: shapes_of(spec) for spec in specs if spec.bounded})


def written(index: Index, tree: Flat) -> Any:
    """`index` in the form of `LedgerState.shapes`."""
    texts = {path: json.dumps(shapes) for path, shapes in index.items()}
    return tree.mirror({path: Shapes({text: optax.MaskedNode()}) for path, text in texts.items()})


def read(state: LedgerState) -> Index:
    """The inverse of `written`, but in the order of the parameters' tree."""
    nodes = jax.tree.leaves_with_path(state.shapes, is_leaf=lambda x: isinstance(x, Shapes))
    return {
        path_of(keys): {name: tuple(shape) for name, shape in json.loads(text).items()}
        for keys, node in nodes
        for text in node.as_json
    }


def wanted_by(model: Model, index: Index, user: str) -> Index:
    """The shapes for the model's specs, stacks included. It raises if `index` does not fit them."""
    wanted = {spec.path: shapes_of(spec) for spec in model.specs if spec.bounded}
    singly = dict(wanted)
    for first, paths in model.stacks.items():
        singly |= {path: {name: x[1:] for name, x in wanted[first].items()} for path in paths}
        if "fingerprint" in wanted[first]:
            wanted[first]["fingerprint"] = (len(paths),)
    if unlike := [path for path in singly | index if singly.get(path) != index.get(path)]:
        raise no_entry(user, unlike[0])
    return wanted


def unpack(
    state: LedgerState, names: Sequence[str] = QUANTITIES, wanted: Index | None = None
) -> dict[str, Fields]:
    """These quantities for every path, or for those `wanted`.

    A stack is wanted under its first path, in a larger shape. Its other members follow that one.
    """
    index = read(state)
    wanted = index if wanted is None else wanted
    rows, ends = {path: {} for path in wanted}, collections.Counter()
    for path, shapes in _in_order(index).items():
        for name in filter(shapes.__contains__, names):
            if path in wanted:
                # It may be in a Flax box, and have further axes in front if `vmap` made it.
                (x,), shape = jax.tree.leaves(getattr(state, name)), wanted[path][name]
                # Outside `jit`, a static slice would be compiled anew for each start.
                own = lax.dynamic_slice_in_dim(x, ends[name], math.prod(shape), -1)
                rows[path][name] = own.reshape(*x.shape[:-1], *shape)
            ends[name] += math.prod(shapes[name])
    return rows


def pack(rows: Mapping[str, Fields], index: Index) -> dict[str, Array]:
    """The inverse of `unpack`. Each array ends with a 0, since Orbax cannot save an empty one."""
    parts = {name: [] for name in QUANTITIES}
    for path in filter(rows.__contains__, _in_order(index)):
        for name in index[path]:
            parts[name].append(rows[path][name])
    types = dict.fromkeys(QUANTITIES, jnp.float32) | {"fingerprint": jnp.uint32}
    return {n: concatenate_unfused([*own, jnp.zeros(1, types[n])]) for n, own in parts.items()}
