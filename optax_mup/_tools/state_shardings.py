"""Works out where an optimizer's state belongs on a mesh, from where the parameters are."""

from typing import Any

import jax
import optax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from optax_mup._engine import state_spec
from optax_mup._rules.states import PerMatrixState, RelativeState, State, WhiteningState
from optax_mup._trees import path_of

_OURS = State | PerMatrixState | RelativeState | WhiteningState


def state_shardings(tx: optax.GradientTransformation, params: Any, shardings: Any = None) -> Any:
    """A `NamedSharding` for each array of `tx.init(params)`, for `jit` or a checkpoint's restore.

    Momenta, whiteners and copies of a parameter are sharded like it. `per_matrix` spreads its state
    over the whole mesh. The rest, which is a few vectors and numbers for each matrix, is
    replicated. It computes nothing and allocates nothing.

    Args:
      tx: any optimizer, chain or wrapper.
      params: what `tx.init` will get, as arrays or `jax.ShapeDtypeStruct`s.
      shardings: the params' `NamedSharding`s, as a tree or a prefix of one. None takes their own.

    Example:
      >>> import jax, optax_mup as mup
      >>> rows = jax.NamedSharding(jax.make_mesh((1,), ("fsdp",)), jax.P("fsdp"))
      >>> params, tx = {"w": jax.numpy.eye(8, device=rows)}, mup.sso(0.05)
      >>> placed = mup.state_shardings(tx, params)
      >>> state = jax.jit(tx.init, out_shardings=placed)(params)
      >>> mup.diagnostics(state)["w"].u.sharding.is_fully_replicated
      True
    """
    arrays = dict(jax.tree.leaves_with_path(params))
    if shardings is None:
        placed = {keys: getattr(x, "sharding", None) for keys, x in arrays.items()}
    else:
        given = dict(jax.tree.leaves_with_path(jax.tree.broadcast(shardings, params)))
        placed = {keys: given.get(keys) for keys in arrays}
    mesh: Any = None
    for keys, sharding in placed.items():
        # `eval_shape` leaves an abstract mesh, on which no checkpoint can be restored.
        if not isinstance(sharding, NamedSharding) or (
            shardings is None and isinstance(sharding.mesh, AbstractMesh)
        ):
            raise ValueError(
                f"{path_of(keys)!r} has the sharding {sharding!r}, which names no devices. Pass "
                "`shardings` with a `NamedSharding(mesh, spec)` for every parameter."
            )
        mesh = sharding.mesh

    def place(keys: tuple[Any, ...], node: Any) -> Any:
        if isinstance(node, PerMatrixState):
            return jax.tree.map(lambda x: NamedSharding(mesh, state_spec(x.shape, mesh)), node)
        replicated: Any = mesh and NamedSharding(mesh, PartitionSpec())
        if isinstance(node, WhiteningState):
            whitener = jax.tree.map_with_path(lambda own, _: placed[own], node.whitener)
            return WhiteningState(replicated, whitener)
        if isinstance(node, State | RelativeState):
            return jax.tree.map(lambda _: replicated, node)
        # `optax.tree_map_params` cannot see into `partition`, but a copy's path ends with its own.
        owners = (keys[i:] for i in range(len(keys) + 1) if keys[i:] in arrays)
        return next((placed[k] for k in owners if arrays[k].shape == node.shape), replicated)

    state = jax.eval_shape(tx.init, params)
    return jax.tree.map_with_path(place, state, is_leaf=lambda node: isinstance(node, _OURS))
