"""Transformer-shaped trees on a mesh, in each way that users shard them."""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mup as mup
from tests import references as ref

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
BOTH = ("data", "model")
# The specs of a matrix that widens, of one that narrows, and of an axis of experts.
LAYOUTS = {
    "replicated": ((None, None), (None, None), None),
    "fsdp": ((BOTH, None), (None, BOTH), None),
    "tensor": ((None, "model"), ("model", None), None),
    "2d": (("data", "model"), ("model", "data"), None),
    "experts": ((None, "model"), ("model", None), "data"),
}
RULES = {"layers/*/kernel": mup.Rule("hidden", in_axes=-2, out_axes=-1)}


def mesh_of(kind, shape=(4, 2)):
    """`kind` is that of both axes, or of each, as in "explicit auto"."""
    return jax.make_mesh(shape, BOTH, tuple(KINDS[own] for own in (kind.split() * 2)[:2]))


def shapes(mesh, layout, layers, scanned=False, width=16, others=False):
    """`jax.ShapeDtypeStruct`s with shardings. `others` adds a leaf of every other role."""
    widens, narrows, experts = LAYOUTS[layout]

    def leaf(shape, spec):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P(*spec)))

    def layer(*stack):
        def kernel(shape, spec):
            return {"kernel": leaf((*stack, *shape), (*[None] * len(stack), *spec))}

        many, on = ((4,), (experts,)) if experts else ((), ())
        mlp = {
            "up": kernel((*many, width, 2 * width), (*on, *widens)),
            "down": kernel((*many, 2 * width, width), (*on, *narrows)),
        }
        return {"query": kernel((width, width), widens), "experts" if experts else "mlp": mlp}

    tree = {"layers": layer(layers) if scanned else [layer() for _ in range(layers)]}
    if others:
        tree["embed"] = {"embedding": leaf((40, width), narrows)}
        tree["norm"] = {"scale": leaf((width,), narrows[1:])}
        tree["head"] = {"kernel": leaf((width, 40), widens), "bias": leaf((40,), widens[1:])}
    return tree


def drawn(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        ref.gaussian(*x.shape, seed=1000 * seed + i) / 3 for i, x in enumerate(leaves)
    )


def shardings(tree):
    return jax.tree.map(lambda x: x.sharding, tree)


def every_rule(layout=RULES):
    """Each rule changes the result: the radii shrink along the chain."""
    return optax.chain(
        optax.trace(0.5),
        mup.scale_by_msign(layout=layout),
        optax.scale_by_learning_rate(0.1),
        mup.spectral_sphere_retract(0.1, 3.0, layout=layout),
        mup.renormalize(2.5, layout=layout),
        mup.spectral_pre_decay(0.1, 0.5, layout=layout),
        mup.spectral_post_clip(2.0, layout=layout),
    )


def compiled_update(tx, tree):
    placed = mup.state_shardings(tx, tree)
    state = jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        jax.eval_shape(tx.init, tree),
        placed,
    )
    return jax.jit(tx.update).lower(tree, state, tree).compile()


def assert_placed(found, expected, like):
    for (keys, a), b, x in zip(
        jax.tree.leaves_with_path(found), *map(jax.tree.leaves, (expected, like)), strict=True
    ):
        assert a.is_equivalent_to(b, x.ndim), (keys, a, b)
