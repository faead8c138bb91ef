import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup
from benchmarks.steps import ablation, gpt, runs
from optax_mup._lab.train.paths import by_path
from tests import references as ref
from tests.helpers import RealTask, step_once, stepper


@pytest.mark.slow
def test_the_recipe_is_the_chain_of_public_parts_that_its_ablation_changes():
    params = gpt.init(jax.random.key(0), 11, 8, 32, 1)
    layout = mup.infer_layout(gpt.forward, params, np.zeros((1, 8), int))
    # The bound is far off, since near it the recipe cuts a little deeper than the public clip.
    rate = 0.4 * mup.transfer(None, steps=(6, 6))["learning_rate"]
    given = {"learning_rate": rate, "radius": 20.0, "weight_decay": 0.05, "max_logit": None}
    made = runs.recipe(6, lambda: layout, **given)
    rebuilt = ablation.rebuilt(6, lambda: layout, **ablation.RECIPE | {"rate": 0.4, "radius": 20.0})
    ends = []
    for tx in (made.tx, rebuilt.tx):
        moved, state, step = params, jax.jit(tx.init)(params), stepper(tx)
        for i in range(6):
            grads = jax.tree.map(lambda x, i=i: ref.gaussian(*x.shape, seed=i // 2), params)
            moved, state = step(moved, state, grads)
        ends.append(by_path(optax.tree.sub(moved, params)))
    for path, expected in ends[1].items():
        assert ref.distance(ends[0][path], ref.f64(expected)) < 2e-3, path


@pytest.mark.slow
def test_the_bound_holds_at_every_step_of_a_run_at_far_too_high_a_rate(ns_dtype):
    radii = {"embedding": 3, "scale": 12, "down/kernel": 8, "head/kernel": 32, "kernel": 4}
    tx, worst = mup.recipe(50, learning_rate=1.2, weight_decay=0.0, ns_dtype=ns_dtype), {}
    for _, _, params, _ in RealTask().run(tx, 50):
        for path, x in by_path(params).items():
            kind = next(kind for kind in radii if path.endswith(kind))
            worst[kind] = max(worst.get(kind, 0), ref.role_norm(path, x) / radii[kind])
    assert max(worst.values()) <= 1.01
    assert worst["embedding"] > 0.99
    # A hidden matrix is cut to 8% below its bound.
    assert min(worst["kernel"], worst["down/kernel"]) > 0.9


@pytest.mark.slow_except("50-0.08")
@pytest.mark.parametrize(("steps", "peak"), [(50, 0.08), (4000, 0.026 / 4**0.4)])
def test_the_schedule_peaks_at_the_default_rate_and_goes_on_at_a_tenth_after_the_run(steps, peak):
    tx, params = mup.recipe(steps, radius=100.0), {"bias": jnp.zeros(2)}

    def step(state, _):
        return tx.update({"bias": jnp.full(2, -0.1)}, state, params)[::-1]

    rates = jax.lax.scan(step, tx.init(params), length=2 * steps)[1]["bias"][:, 0]
    planned = np.interp(np.arange(steps), [-1, steps / 50 - 1, steps / 50, steps], [0, 1, 1, 0])
    later = np.interp(np.arange(steps), [-1, steps / 10 - 1], [0, 0.1])
    np.testing.assert_allclose(rates, peak * np.concatenate([planned, later]), atol=1e-5)


def rate_and_decay(tx, count):
    """As one step at this count shows them, for a steady gradient and for none."""
    params = {"bias": jnp.zeros(1), "kernel": jnp.eye(2)}
    grads = {"bias": jnp.full(1, -0.1), "kernel": jnp.zeros((2, 2))}
    skip = lambda _, state: tx.update(grads, state, params)[1]  # noqa: E731
    updates = tx.update(grads, jax.lax.fori_loop(0, count, skip, tx.init(params)), params)[0]
    return updates["bias"][0], -updates["kernel"][0, 0] / updates["bias"][0]


@pytest.mark.slow_except("4096", "plateau")
@pytest.mark.parametrize(
    ("given", "count", "rate", "decay"),
    [
        pytest.param({"batch_tokens": 64}, 19, 1, 1, id="small"),
        pytest.param({"batch_tokens": 4096}, 19, 4**0.3, 4**0.3, id="4096"),
        pytest.param({"batch_tokens": 2**22}, 19, 2, 2, id="huge"),
        pytest.param({"cooldown": 0.2}, 700, 1.78**-0.75, 1, id="plateau"),
        pytest.param({"cooldown": 0.2, "learning_rate": 0.026}, 900, 0.5, 1, id="cooling"),
    ],
)
def test_the_default_rate_and_decay_follow_the_batch_and_the_schedule(given, count, rate, decay):
    found = jax.jit(lambda: rate_and_decay(mup.recipe(1000, **given), count))()
    np.testing.assert_allclose(found, [0.026 * rate, 0.078 * decay], 1e-3)


@pytest.mark.parametrize(
    "given",
    [
        {"cooldown": 0},
        {"cooldown": 20},
        {"cooldown": 0.2, "learning_rate": lambda _: 0.1},
        {"batch_tokens": 0},
    ],
    ids=lambda given: str(list(given)),
)
def test_a_wrong_cooldown_or_batch_is_named(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        mup.recipe(10, **given)


@pytest.mark.slow
def test_a_longer_recipe_takes_up_a_finished_state_where_its_own_schedule_is():
    params, grads = {"bias": jnp.zeros(1)}, {"bias": jnp.full(1, -0.1)}
    first, longer = mup.recipe(100), mup.recipe(200)
    state = jax.lax.fori_loop(
        0, 100, lambda _, x: first.update(grads, x, params)[1], first.init(params)
    )
    step = longer.update(grads, state, params)[0]["bias"][0]
    assert step == pytest.approx(0.026 * 5**0.4 * 100 / 196, 1e-3)


@pytest.mark.parametrize(
    ("steps", "rate", "step"), [(999, 0.01, 0.03), (999, 0.5, 0.1), (10, 0.5, 0.24)]
)
def test_a_gain_moves_by_three_times_the_rate_up_to_a_cap(steps, rate, step):
    params = {"scale": jnp.ones(2), "bias": jnp.zeros(2)}
    new, _ = step_once(
        mup.recipe(steps, learning_rate=lambda _: rate), params, optax.tree.ones_like(params)
    )
    assert (1 - new["scale"][0], -new["bias"][0]) == pytest.approx((step, rate), 1e-4)


@pytest.mark.slow_except("8-2")
@pytest.mark.parametrize(("layers", "radius"), [(2, 4), (3, 4), (8, 2)])
def test_a_branchs_bound_shrinks_with_depth_only_past_eight_branches(layers, radius):
    params = jax.eval_shape(lambda: gpt.init(jax.random.key(0), 11, 8, 32, layers))
    traced = mup.infer_layout(gpt.forward, params, np.zeros((1, 8), int))
    tx = mup.recipe(9, layout=mup.Layout.from_json(traced.to_json()))
    bounds = jax.jit(lambda p: {k: x.bound for k, x in mup.diagnostics(tx.init(p)).items()})
    assert bounds(optax.tree.zeros_like(params))["blocks/0/out"] == pytest.approx(radius)


def test_a_rules_radius_and_decay_mean_what_they_do_elsewhere():
    params = {name: np.full(4, 3.0, np.float32) for name in ("a/scale", "b/scale", "c/scale")}
    layout = {"a/scale": {"radius": 2}, "b/scale": {"decay_multiplier": 2}}
    tx = mup.recipe(10, learning_rate=lambda _: 0.1, layout=layout)
    new, _ = step_once(tx, params, optax.tree.zeros_like(params))
    assert [x[0] for x in new.values()] == pytest.approx([2, 3 * (1 - 0.1 * 0.24 * 2), 3])


def test_a_frozen_leafs_gradient_does_not_count_towards_the_clip():
    params = {"kernel": ref.gaussian(4, 4) / 4, "count": np.int32([1, 2]), "bias": np.zeros(4, "f")}
    tx = mup.recipe(10, layout={"count": {"frozen": True}, "bias": {"frozen": True}})
    grads = {"kernel": np.eye(4, dtype="f"), "count": np.zeros(2, jax.dtypes.float0)}
    updates, _ = tx.update(grads | {"bias": np.full(4, np.nan, "f")}, tx.init(params), params)
    assert np.trace(updates["kernel"]) < -0.2


@pytest.mark.slow_except("None")
def test_sharded_steps_are_those_of_one_device(ns_dtype):
    """The tall and the wide matrices share one turn of the devices, and all reach their bounds."""
    down, up = ref.gaussian(2, 32, 16) / 16, ref.gaussian(2, 16, 32) / 4
    params = {"layers": {"down": {"kernel": down}, "up": {"kernel": up}}}
    # A half type magnifies the last bit of a sum, so there both programs must add in one order.
    # Shards would reorder the global norm, and these two passes of the compiler any other sum.
    tx = mup.recipe(5, radius=0.7, ns_dtype=ns_dtype, max_grad_norm=None if ns_dtype else 1.0)
    in_order = {"xla_disable_hlo_passes": "fusion,algsimp"} if ns_dtype else None
    mesh = jax.make_mesh((4,), ("fsdp",), (jax.sharding.AxisType.Auto,))
    placed = jax.device_put(params, jax.NamedSharding(mesh, jax.P(None, "fsdp")))
    init = jax.jit(tx.init, out_shardings=mup.state_shardings(tx, placed))
    step, ends = jax.jit(stepper(tx), compiler_options=in_order), []
    for moved, state in ((params, tx.init(params)), (placed, init(placed))):
        for _ in range(3):
            moved, state = step(moved, state, moved)
        ends.append(jax.device_get(moved))
    chex.assert_trees_all_close(*ends, atol=1e-5)


def test_nnx_shards_the_whiteners_as_it_does_the_momentum():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("data", "model"))

    def made():
        layers = (
            nnx.Linear(*s, kernel_init=init, rngs=nnx.Rngs(0)) for s in [(64, 2048), (64, 16)]
        )
        return nnx.Optimizer(
            nnx.Sequential(*layers),
            mup.recipe(9, layout={"*kernel": mup.Rule("hidden")}),
            wrt=nnx.Param,
        )

    with jax.set_mesh(mesh):
        optimizer = nnx.eval_shape(made)
        specs = by_path(nnx.get_partition_spec(nnx.state(optimizer)))
    arrays = by_path(nnx.state(optimizer))
    whiteners = {path: x for path, x in arrays.items() if "whitener" in path}
    momenta = [x for path, x in arrays.items() if "trace" in path]
    assert sorted(x.shape for x in whiteners.values()) == [(64, 16), (64, 512)]
    for (path, x), momentum in zip(whiteners.items(), momenta, strict=True):
        assert specs[path] == jax.P("data", "model")
        assert x.sharding == momentum.sharding


def test_the_state_of_a_transformer_is_under_one_and_a_half_times_its_weights():
    params = jax.eval_shape(lambda: gpt.init(jax.random.key(0), 11, 8, 1024, 1))
    layout = mup.infer_layout(gpt.forward, params, np.zeros((1, 8), int))
    state = jax.eval_shape(mup.recipe(9, layout=layout).init, params)
    sizes = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(t)) for t in (state, params)]
    assert sizes[0] < 1.4 * sizes[1]


def test_check_chain_accepts_it():
    said = mup.check_chain(mup.recipe(100), {"kernel": ref.gaussian(6, 10) / 4})
    assert said.startswith("The chain descends. Last come spectral_post_clip")


def test_transfer_composes_and_its_result_makes_a_recipe():
    carry = functools.partial(mup.transfer, steps=(1, 1))
    assert carry(0.1) == {"steps": 1, "learning_rate": 0.1}
    halfway = carry(0.1, steps=(500, 2000), batch_size=(16, 32))["learning_rate"]
    whole = carry(0.1, steps=(500, 8000), batch_size=(16, 128))
    assert whole == pytest.approx(carry(halfway, steps=(2000, 8000), batch_size=(32, 128)))
    assert carry(0.1, steps=(1, 4))["learning_rate"] < 0.1
    assert carry(0.1, batch_size=(1, 4))["learning_rate"] > 0.1
    assert carry(0.1, batch_size=(1, 1000))["learning_rate"] == pytest.approx(0.2)
    both = carry(0.1, steps=(1, 4), batch_size=(1, 2), weight_decay=0.2)
    assert both["weight_decay"] == pytest.approx(2 * both["learning_rate"])
    assert isinstance(mup.recipe(**whole), optax.GradientTransformation)
