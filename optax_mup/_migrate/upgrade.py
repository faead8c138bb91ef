"""Fills today's state from a saved one. Arrays are matched by name, whatever holds them."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from optax_mup._migrate import recipe_1
from optax_mup._rules import whitening
from optax_mup._rules.states import GuardState, LedgerState, WhiteningState
from optax_mup._spec import ParamSpec
from optax_mup._tools.state_shardings import state_shardings
from optax_mup._trees import flatten, path_of

# The states that format 1 did not have, each with a field that it lacked.
_ADDED = {GuardState: "skipped", LedgerState: "ceiling", WhiteningState: "count"}
_CHANGED = tuple(_ADDED)


def _name(*parts: str) -> str:
    """Without the `value` that Flax's boxes add, since a checkpoint may have dropped them."""
    return re.sub("(/value)+$", "", "/".join(filter(None, parts)))


def _by_name(tree: Any, prefix: str = "") -> dict[str, Any]:
    return {_name(prefix, path_of(keys)): x for keys, x in jax.tree.leaves_with_path(tree)}


def _changed(state: Any) -> dict[str, Any]:
    """The parts whose fields are not those of format 1, by name."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, _CHANGED))
    return {path_of(keys): node for keys, node in nodes if isinstance(node, _CHANGED)}


def _is_on_a_mesh(x: Any) -> bool:
    placed = getattr(x, "sharding", None)
    return isinstance(placed, NamedSharding) and isinstance(placed.mesh, Mesh)


def _misfit(what: str) -> ValueError:
    return ValueError(
        f"The saved state is of another optimizer or model: {what}. Give `upgrade_state` the "
        "optimizer's state alone, with `tx` and `params` as they were when it was saved."
    )


def _packed_shapes(state: Any) -> set[str]:
    """The names that say how arrays are packed. They end in empty nodes, and not in arrays."""

    def is_empty(node: Any) -> bool:
        return node is None or (isinstance(node, tuple | list | dict) and not node)

    names = (path_of(keys) for keys, _ in jax.tree.leaves_with_path(state, is_leaf=is_empty))
    return {name for name in names if "/as_json/" in name}


class _Saved:
    """Hands out each array once, so that any that is left over shows."""

    def __init__(self, state: Any) -> None:
        self.arrays = _by_name(state)

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self.arrays:
            raise _misfit(f"it has no {name!r}")
        if (own := np.shape(self.arrays[name])) != shape:
            raise _misfit(f"its {name!r} has the shape {own}, and not {shape}")
        return self.arrays.pop(name)


def _from_format_1(
    saved: _Saved, prefix: str, fresh: Any, specs: dict[str, ParamSpec]
) -> Iterator[tuple[str, Any]]:
    """The arrays of a state whose fields have changed, by today's names."""
    if isinstance(fresh, GuardState):
        yield from _by_name(fresh, prefix).items()
        return
    if isinstance(fresh, LedgerState):

        def take(name: str, path: str, shape: tuple[int, ...]) -> Any:
            return saved.take(_name(prefix, name, path), shape)

        yield from _by_name(recipe_1.ledger(fresh, take), prefix).items()
        return
    # It only times the refreshes.
    yield _name(prefix, "count"), fresh.count
    for path, x in flatten(fresh.whitener).arrays.items():
        spec = specs[path]
        both = zip(
            recipe_1.whitener_names(prefix, spec), recipe_1.whitener_shapes(spec, x), strict=True
        )
        old: list[Any] = [shape and saved.take(_name(name), shape) for name, shape in both]
        # One that is committed to a single device could not meet the params' mesh.
        old = [own if _is_on_a_mesh(own) else jax.device_get(own) for own in old]
        yield _name(prefix, "whitener", path), recipe_1.whitener(spec, old, x)


def upgrade_state(saved: Any, tx: optax.GradientTransformation, params: Any) -> Any:
    """Turns an optimizer state that any release wrote into the tree that `tx.init(params)` makes.

    Momenta, counts, bounds and whiteners carry over. A state that is already up to date comes back
    the same, so it is safe to call after every restore. Arrays on a mesh stay where they are, and
    the rest are placed by `state_shardings` if `params` are on one. The state of another optimizer
    or model raises a `ValueError` that names the first array that does not fit.

    Args:
      saved: the state, unpickled, or as Orbax or Flax restores it with no target.
      tx: the whole optimizer, with its chain and wrappers, as it was made for the saved run.
      params: the restored parameters, with their values.

    Example:
      >>> import pickle, jax.numpy as jnp, optax_mup as mup
      >>> params, tx = {"kernel": jnp.eye(4)}, mup.recipe(100)
      >>> saved = pickle.loads(pickle.dumps(tx.init(params)))
      >>> updates, state = tx.update(params, mup.upgrade_state(saved, tx, params), params)
    """
    leaves = jax.tree.leaves(params)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        raise ValueError("`upgrade_state` needs the values of `params`. Restore those first.")
    on_mesh = bool(leaves) and all(map(_is_on_a_mesh, leaves))
    shapes = jax.eval_shape(tx.init, params)
    placed = state_shardings(tx, params) if on_mesh else None

    stored, found = _Saved(saved), {}
    added = {at: _name(at, _ADDED[type(node)]) for at, node in _changed(shapes).items()}
    outdated = [prefix for prefix, name in added.items() if name not in stored.arrays]

    # A file of arrays alone does not have them.
    if (packed := _packed_shapes(saved)) and (unlike := packed ^ _packed_shapes(shapes)):
        raise _misfit(f"its layout differs at {min(unlike).partition('/as_json/')[0]!r}")

    def parts(state: Any) -> dict[str, Any]:
        return {prefix: node for prefix, node in _changed(state).items() if prefix in outdated}

    if outdated:
        # Only these parts are computed, so there is never a second copy of the momenta.
        init = jax.jit(lambda p: parts(tx.init(p)), out_shardings=placed and parts(placed))
        # The specs are seen while `init` is traced, which a `jit` inside `tx` would skip.
        jax.clear_caches()
        with whitening.watching_specs() as specs:
            first = init(params)
        for prefix, fresh in first.items():
            found |= _from_format_1(stored, prefix, fresh, specs)

    def filled(keys: tuple[Any, ...], like: Any, to: Any = None) -> jax.Array:
        name = _name(path_of(keys))
        x = found[name] if name in found else stored.take(name, like.shape)
        if getattr(x, "dtype", None) != like.dtype:
            x = jnp.asarray(x, like.dtype)
        return x if _is_on_a_mesh(x) else jax.device_put(x, to)

    state = jax.tree.map_with_path(filled, shapes, *([placed] if on_mesh else []))
    # `inject_hyperparams` kept the default radius while that was a number. The bounds hold it.
    if spare := [name for name in stored.arrays if not name.endswith("hyperparams/radius")]:
        raise _misfit(f"`tx` has no place for its {spare[0]!r}")
    return state
