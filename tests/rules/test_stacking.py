"""Many small parameters are stepped as one stack, and nothing but the program's size shows it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optax_mup as mup
from optax_mup._rules import stacking
from tests import references as ref
from tests.helpers import stepper

SHAPES = {"up/kernel": (8, 12), "qkv/kernel": (8, 24), "norm/scale": (8,)}
LAYOUT = {"*qkv/kernel": mup.Rule(split_out=3), "layer_10/up/kernel": mup.Rule(frozen=True)}


def tree(layers=11):
    """Each layer has a size of its own, so that no two can be mixed up unseen."""
    own = {
        f"layer_{i}/{name}": ref.gaussian(*shape, seed=i) * (i + 1) / 40
        for i in range(layers)
        for name, shape in SHAPES.items()
    }
    return own | {"odd/kernel": ref.gaussian(8, 12) / 9}


def trained(tx, params, state=None, steps=4):
    step, state = stepper(tx), tx.init(params) if state is None else state
    start = params
    for i in range(steps):
        grads = jax.tree.map(lambda w, i=i: jnp.sin(99 * (i + 1) * w), start)
        params, state = step(params, state, grads)
    return params, state


@pytest.mark.slow_except("None-1.0")
@pytest.mark.parametrize("radius", [1.0, "initial"])
def test_a_stack_steps_as_its_parameters_would_alone(radius, ns_dtype, monkeypatch):
    def run():
        tx = mup.recipe(9, radius=radius, max_grad_norm=None, ns_dtype=ns_dtype, layout=LAYOUT)
        return trained(tx, tree())

    params, state = run()
    monkeypatch.setattr(stacking, "_FEWEST", 100)
    alone, own = run()
    assert jax.tree.structure(state) == jax.tree.structure(own)
    # A half type turns a difference in the last bit of its input into one in its own.
    error = float(jnp.finfo(ns_dtype).eps) if ns_dtype else 1e-5
    chex.assert_trees_all_close(params, alone, atol=error)
    chex.assert_trees_all_close(state[1], own[1], atol=1e-6)
    expected = mup.diagnostics(own)
    for path, found in mup.diagnostics(state).items():
        np.testing.assert_allclose(found.bound, expected[path].bound, rtol=1e-5)
        if "up" in path:
            assert ref.norm(params[path]) <= 1.001 * found.bound
            np.testing.assert_allclose(found.u @ params[path] @ found.v, found.norm, rtol=1e-4)


@pytest.mark.slow
def test_a_program_grows_by_no_more_for_each_leaf_than_adamws():
    def size(tx, leaves):
        params = {f"Dense_{i}/kernel": jax.ShapeDtypeStruct((8, 8), "f") for i in range(leaves)}
        state = jax.eval_shape(tx.init, params)
        text = jax.jit(tx.update).lower(params, state, params).as_text()
        return np.array([len(jax.tree.leaves(state)), text.count("\n")])

    ours, theirs = (size(tx, 64) - size(tx, 32) for tx in (mup.recipe(9), optax.adamw(0.1)))
    assert np.all(ours <= theirs)


@pytest.mark.slow
def test_two_layers_that_change_places_are_noticed():
    tx = mup.recipe(9, learning_rate=lambda _: 0.0, radius="initial", layout=LAYOUT)
    params, (small, large) = tree(), ("layer_1/up/kernel", "layer_7/up/kernel")
    swapped = params | {small: params[large], large: params[small]}
    moved, _ = trained(tx, swapped, tx.init(params), steps=1)
    assert ref.norm(moved[small]) <= 1.001 * ref.norm(params[small])
    np.testing.assert_array_equal(moved["layer_5/up/kernel"], params["layer_5/up/kernel"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("layers", [3, 11])
def test_states_stay_sharded_where_leaves_that_look_alike_are_not(layers, kind):
    mesh, params = jax.make_mesh((4,), ("fsdp",), (kind,)), tree(layers)
    tx = mup.recipe(9, radius=1.0, layout={"*qkv/kernel": mup.Rule(split_out=3)})
    specs = dict.fromkeys(params, jax.P("fsdp")) | {"layer_1/up/kernel": jax.P(None, "fsdp")}
    placed = {p: jax.device_put(x, jax.NamedSharding(mesh, specs[p])) for p, x in params.items()}
    wanted = mup.state_shardings(tx, placed)
    moved, state = trained(tx, placed, jax.jit(tx.init, out_shardings=wanted)(placed), steps=2)
    for x, like in zip(*map(jax.tree.leaves, (state, wanted)), strict=True):
        assert x.sharding.is_equivalent_to(like, x.ndim)
    for path, x in moved.items():
        assert x.sharding.is_equivalent_to(placed[path].sharding, x.ndim)
    chex.assert_trees_all_close(jax.device_get(moved), trained(tx, params, steps=2)[0], atol=1e-5)


@pytest.mark.slow
def test_an_nnx_model_with_many_layers_learns():
    layers = [nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(12)]
    model, x = nnx.Sequential(*layers), ref.gaussian(16, 8)
    optimizer = nnx.Optimizer(model, mup.recipe(60, learning_rate=0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - 1) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    assert len(mup.diagnostics(optimizer)) == 24


@pytest.mark.slow
def test_warnings_and_the_chain_check_name_each_parameter():
    params, tx = tree(), mup.recipe(9, radius=4.0, layout=LAYOUT)
    with pytest.warns(UserWarning, match=r"bound of: 'layer_3/up/kernel' [\d.]+x\.\n"):
        tx.init(params | {"layer_3/up/kernel": 99 * params["layer_3/up/kernel"]})
    assert "Last come spectral_post_clip" in mup.check_chain(tx, params, layout=LAYOUT)
    later = optax.masked(optax.scale(2.0), {p: p == "layer_4/up/kernel" for p in params})
    with pytest.raises(ValueError, match="changes its update of 'layer_4/up/kernel'"):
        mup.check_chain(optax.chain(tx, later), params, layout=LAYOUT)


@pytest.mark.slow_except("free")
@pytest.mark.parametrize(
    "rule", [mup.Rule(constrained=False), mup.Rule(in_axes=1, out_axes=0)], ids=["free", "turned"]
)
def test_the_state_of_another_layout_is_refused(rule):
    params, tx = tree(), mup.recipe(9, layout=LAYOUT)
    other = mup.recipe(9, layout=LAYOUT | {"layer_4/up/kernel": rule})
    for made, used in ((tx, other), (other, tx)):
        with pytest.raises(ValueError, match="with the same layout"):
            jax.eval_shape(used.update, params, jax.eval_shape(made.init, params), params)


def test_a_saved_state_with_as_many_bounds_for_other_parameters_is_refused():
    params = {f"{name}/kernel": jnp.eye(4) for name in "abc"}
    made, used = (mup.recipe(9, layout={f"{n}/*": mup.Rule(constrained=False)}) for n in "ac")
    state = made.init(params)
    for saved in (state, serialization.msgpack_restore(serialization.to_bytes(state))):
        with pytest.raises(ValueError, match="layout differs at '6/shapes/a/kernel'"):
            mup.upgrade_state(saved, used, params)


def test_optax_maps_over_the_state_beside_a_tree_like_the_params():
    def is_masked(x):
        return isinstance(x, optax.MaskedNode)

    def halved(x, factor):
        return x if is_masked(x) else factor * x

    params, tx = tree(1), mup.recipe(9)
    state, factors = tx.init(params), dict.fromkeys(params, 0.5)
    mapped = optax.tree_map_params(tx, halved, state, factors, is_leaf=is_masked)
    chex.assert_trees_all_equal(mapped[-1], state[-1])
    assert mapped[2].whitener["odd/kernel"][0, 0] == 0.5


def test_checkpoints_keep_the_order_of_the_packed_arrays(tmp_path):
    sizes = {"b/bias": 3.0, "a/scale": 4.0, "a/bias": 2.0}
    params = {path: jnp.full(4, size) for path, size in sizes.items()}
    params |= {"a/kernel": 6 * jnp.eye(5), "z/kernel": 5 * jnp.eye(2)}
    tx = mup.recipe(9, radius="initial")
    state, blank = tx.init(params), tx.init(optax.tree.zeros_like(params))
    # A bias's norm is its length, and a gain's its largest entry.
    np.testing.assert_allclose(state[-1].bound, [4, 6, 4, 5, 6, 0], rtol=1e-5)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        by_orbax, plain = (checkpointer.restore(tmp_path / "state", x) for x in (blank, None))
    by_flax = serialization.from_bytes(blank, serialization.to_bytes(state))
    chex.assert_trees_all_equal(state, by_orbax, by_flax, mup.upgrade_state(plain, tx, params))
