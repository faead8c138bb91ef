"""States that earlier releases wrote open through `upgrade_state`."""

import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optax_mup as mup
from tests import references as ref
from tests.helpers import stepper
from tests.release import cases


def released(name):
    """The params, the state, and the params after the release's next step."""
    return pickle.loads((cases.C7B892F / "states.pickle").read_bytes())[name]


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.slow_except("recipe")
@pytest.mark.parametrize("name", cases.PICKLED)
def test_a_pickled_state_opens_and_training_goes_on_as_it_would_have(name):
    (params, saved, expected), tx = released(name), cases.PICKLED[name]()
    state = mup.upgrade_state(saved, tx, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(tx.init, params))
    now = cases.named(state)
    kept = {path: x for path, x in cases.named(saved).items() if path in now}
    moved = r"\.(inner_states|bound|norm|u|v)\['"
    assert all(re.search(moved, path) for path in cases.named(saved).keys() - kept.keys())
    chex.assert_trees_all_equal(mup.diagnostics(state), mup.diagnostics(saved))
    assert sum(".trace" in path for path in kept) >= 6
    chex.assert_trees_all_equal({path: now[path] for path in kept}, kept)
    chex.assert_trees_all_equal(mup.upgrade_state(state, tx, params), state)
    moved, _ = stepper(tx)(params, state, cases.gradients(cases.STEPS, cases.MORE_SHAPES))
    for path, x in params.items():
        # The clip of "initial" now leaves room below its bound, which the release's did not.
        if not (
            name == "initial" and path in ("experts", "fused", "conv", "uneven", "thin", "value")
        ):
            assert cosine(moved[path] - x, expected[path] - x) > 0.95, path


def test_whiteners_keep_their_diagonal_blocks():
    params, saved, _ = released("recipe")
    old, new = saved[2].inner_states, mup.upgrade_state(saved, cases._recipe(), params)[2].whitener
    same = {
        "conv": (new["conv"].reshape(36, 36), old["conv"]),
        "experts": (new["experts"][1, 6:, :6], old["experts"][1, 6:, 6:]),
        "fused": (new["fused"][:, 12:20], old["fused"][1]),
        "uneven": (new["uneven"][4:8, 16:], old["uneven"][1][1, 4:8, 4:8]),
        "last block": (new["uneven"][8:, 16:18], old["uneven"][1][1, 8:, 8:]),
        "thin": (new["thin"][:39], np.tile(np.eye(3), (13, 1))),
    }
    assert np.abs(old["conv"] - np.eye(36)).max() > 0.01
    for what, (found, expected) in same.items():
        np.testing.assert_allclose(found, expected, atol=5e-4, err_msg=what)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe", "wrapped"])
def test_a_restore_with_no_target_gives_the_same(name, tmp_path):
    (params, saved, _), tx = released(name), cases.PICKLED[name]()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", jax.device_put(saved))
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state")
    by_flax = serialization.msgpack_restore(serialization.to_bytes(saved))
    for plain in (by_orbax, by_flax):
        chex.assert_trees_all_equal(*(mup.upgrade_state(x, tx, params) for x in (plain, saved)))


@pytest.mark.slow_except("whitened")
@pytest.mark.parametrize("name", cases.CHANGED)
def test_the_states_of_bef351c_open(name):
    with np.load(cases.BEF351C / "states.npz") as arrays:
        own = {k.removeprefix(f"{name} saved"): arrays[k] for k in arrays if f"{name} saved" in k}
        expected = {path: arrays[f"{name} next[0]['{path}']"] for path in cases.SHAPES}
    # From `[1][2].inner_states['fused']` to `2/inner_states/fused`.
    plain = str.maketrans({"[": "/", ".": "/", "]": None, "'": None})
    saved = {k[3:].translate(plain)[1:]: x for k, x in own.items() if k.startswith("[1]")}
    params, tx = {path: own[f"[0]['{path}']"] for path in cases.SHAPES}, cases.ADDED[name]()
    state = mup.upgrade_state(saved, tx, params)
    moved, _ = stepper(tx)(params, state, cases.gradients(cases.STEPS))
    for path, x in params.items():
        assert cosine(moved[path] - x, expected[path] - x) > 0.95, path


@pytest.mark.slow_except("AxisType.Explicit")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_state_stays_sharded(kind):
    (params, saved, _), tx = released("recipe"), cases._recipe()
    mesh = jax.make_mesh((2,), ("fsdp",), (kind,))
    specs = {"experts": jax.P(None, None, "fsdp"), "fused": jax.P("fsdp")}
    specs |= {"conv": jax.P(None, None, None, "fsdp")}
    placed = {
        p: jax.device_put(x, jax.NamedSharding(mesh, specs.get(p, jax.P())))
        for p, x in params.items()
    }
    old = saved[2].inner_states
    old["experts"] = jax.device_put(old["experts"], jax.NamedSharding(mesh, jax.P("fsdp")))
    state = mup.upgrade_state(saved, tx, placed)
    for x, wanted in zip(
        *map(jax.tree.leaves, (state, mup.state_shardings(tx, placed))), strict=True
    ):
        assert x.sharding.is_equivalent_to(wanted, x.ndim)
    assert not state[2].whitener["conv"].is_fully_replicated
    whole = mup.upgrade_state(released("recipe")[1], tx, params)
    chex.assert_trees_all_equal(*jax.device_get((state[2], whole[2])))


@pytest.mark.slow
def test_an_ensemble_under_vmap_and_jit_opens_as_each_member_would():
    (params, saved, _), one = released("recipe"), cases._recipe()
    tx = optax.GradientTransformation(jax.jit(jax.vmap(one.init)), jax.vmap(one.update))
    many, stacked = jax.tree.map(lambda x: np.stack([x, x]), (params, saved))
    tx.init(many)
    second = jax.tree.map(lambda x: x[1], mup.upgrade_state(stacked, tx, many))
    chex.assert_trees_all_close(second, mup.upgrade_state(saved, one, params), rtol=1e-3)


@pytest.mark.slow
def test_an_nnx_optimizer_takes_the_upgraded_state():
    class Model(nnx.Module):
        def __init__(self, arrays):
            for path, x in arrays.items():
                setattr(self, path, nnx.Param(jnp.asarray(x)))

    (params, saved, expected), tx = released("recipe"), cases._recipe()
    model = Model(params)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = mup.upgrade_state(saved, tx, nnx.state(model, nnx.Param))
    like = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = nnx.data(like.unflatten(jax.tree.leaves(state)))
    optimizer.update(model, nnx.state(Model(cases.gradients(cases.STEPS, cases.MORE_SHAPES))))
    assert cosine(model.conv[...] - params["conv"], expected["conv"] - params["conv"]) > 0.95


def test_a_state_of_another_optimizer_or_model_is_refused_by_name():
    params, saved, _ = released("recipe")
    tx, fewer = cases._recipe(), {path: x for path, x in params.items() if path != "bias"}
    for given, message in [
        ((released("sso")[1], tx, params), "it has no '6/bound/bias'"),
        ((saved, cases.PICKLED["sso"](), params), "it has no '0/inner_states/adam"),
        ((saved, optax.sgd(0.1), params), "no place for its '1/inner_states/adam"),
        ((saved, tx, fewer), "no place for its '.*bias'"),
        ((saved, tx, params | {"value": ref.gaussian(8, 4)}), r"shape \(9, 9\), and not \(8, 8\)"),
        ((saved, tx, jax.eval_shape(lambda: params)), "needs the values"),
    ]:
        with pytest.raises(ValueError, match=message):
            mup.upgrade_state(*given)


@pytest.mark.slow
def test_a_state_that_inject_hyperparams_gave_the_default_radius_opens():
    """The release's default was the number, so this is the state that it wrote."""
    params, make = cases.drawn(), optax.inject_hyperparams(mup.sso)
    then, now = make(0.1, radius=2.0, layout=cases.LAYOUT), make(0.1, layout=cases.LAYOUT)
    params, saved = stepper(then)(params, then.init(params), cases.gradients(0))
    state = mup.upgrade_state(saved, now, params)
    ends = (
        stepper(tx)(params, x, cases.gradients(1))[0] for tx, x in ((then, saved), (now, state))
    )
    chex.assert_trees_all_close(*ends, atol=1e-6)


def test_an_old_state_given_to_update_names_the_remedy():
    params, saved, _ = released("recipe")
    with pytest.raises(ValueError, match="upgrade_state"):
        cases._recipe().update(params, saved, params)
