"""Every transformation and optimizer, crossed with all that Optax and Flax users wrap around it."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import references as ref
from tests.helpers import preconditioned, stepper


def descending(*parts):
    def make(learning_rate, radius=2.0):
        made = (part(learning_rate, radius) for part in parts)
        return optax.chain(optax.trace(0.5), optax.scale_by_learning_rate(learning_rate), *made)

    return make


def msign_chain(learning_rate):
    return optax.chain(mup.scale_by_msign(), optax.scale_by_learning_rate(learning_rate))


def own_rule(learning_rate):
    """It closes over the rate, which some tests trace."""
    decay = RATE if callable(learning_rate) else learning_rate
    rule = mup.per_matrix(preconditioned(decay))
    return optax.chain(rule, optax.scale_by_learning_rate(learning_rate))


def recipe(learning_rate, mu_dtype=None):
    """With a schedule in place of its own, and no clip to tie one leaf's step to the others."""
    rate = learning_rate if callable(learning_rate) else lambda _: learning_rate
    return mup.recipe(STEPS, learning_rate=rate, max_grad_norm=None, mu_dtype=mu_dtype)


MAKERS = {
    "scale_by_msign": msign_chain,
    "post_clip": descending(lambda _, radius: mup.spectral_post_clip(radius)),
    "pre_decay": descending(lambda rate, radius: mup.spectral_pre_decay(rate, 1 / radius)),
    "sphere": descending(mup.spectral_sphere_retract),
    "renormalize": descending(lambda _, radius: mup.renormalize(radius)),
    "per_matrix": own_rule,
    "muon": functools.partial(mup.muon, constraint="pre_decay", weight_decay=0.1),
    "sso": mup.sso,
    "muon_sphere": mup.muon_sphere,
    "hyperball": mup.hyperball,
    "published_hyperball": functools.partial(mup.hyperball, variant="published"),
    "fine_tune": mup.fine_tune,
    "recipe": recipe,
    "adamw": functools.partial(mup.adamw, weight_decay=0.1),
}
RATE, STEPS = 0.125, 3
WEIGHT = ref.with_spectrum((6, 10), 2.55 * 0.7 ** np.arange(6))
PARAMS = {"kernel": WEIGHT, "bias": ref.gaussian(10)}
GRADS = [
    {path: ref.gaussian(*x.shape, seed=i + 1) - x for path, x in PARAMS.items()}
    for i in range(STEPS)
]


def run(tx, params=PARAMS, grads=GRADS):
    step, state = stepper(tx), tx.init(params)
    for gradient in grads:
        params, state = step(params, state, gradient)
    return params, state


class Subject:
    """A transformation, and where it takes the parameters with nothing around it."""

    def __init__(self, name):
        self.make, self.tx = MAKERS[name], MAKERS[name](RATE)
        self.params, self.state = run(self.tx)

    def assert_reached(self, params):
        found = by_path(params)
        for path, expected in self.params.items():
            assert ref.distance(expected, PARAMS[path]) > 0.01
            np.testing.assert_allclose(found[path], expected, atol=2e-4, err_msg=path)


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in MAKERS]
)
def subject(request):
    return Subject(request.param)


@pytest.mark.slow_except("recipe", "muon", "per_matrix")
def test_one_trace_with_donation_and_extra_arguments(subject):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        traces.append(None)
        updates, state = subject.tx.update(grads, state, params, value=1.0, unknown="ignored")
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.array, PARAMS)
    state = subject.tx.init(params)
    for grads in GRADS:
        params, state = step(params, state, grads)
    assert len(traces) == 1
    subject.assert_reached(params)


@pytest.mark.slow_except("muon", "per_matrix")
def test_scan_under_vmap_over_the_learning_rate(subject):
    def train(rate):
        tx, grads = subject.make(rate), jax.tree.map(lambda *x: jnp.stack(x), *GRADS)
        start = (PARAMS, tx.init(PARAMS))
        return jax.lax.scan(lambda carry, g: (stepper(tx)(*carry, g), None), start, grads)[0][0]

    both = jax.jit(jax.vmap(train))(jnp.float32([RATE / 10, RATE]))
    subject.assert_reached({path: x[1] for path, x in both.items()})
    assert ref.distance(both["kernel"][0], ref.f64(both["kernel"][1])) > 0.01


def pausing(count):
    return jnp.where(count < STEPS, RATE, 0.0)


@pytest.mark.slow_except("recipe-inject_hyperparams", "per_matrix-inject_hyperparams")
@pytest.mark.parametrize("inject", [False, True], ids=["bare", "inject_hyperparams"])
def test_a_schedule_is_followed(subject, inject):
    tx = optax.inject_hyperparams(subject.make)(pausing) if inject else subject.make(pausing)
    subject.assert_reached(run(tx, grads=GRADS * 2)[0])


@pytest.mark.slow_except("muon")
def test_multi_steps_around_apply_if_finite(subject):
    tx = optax.MultiSteps(subject.tx, 2).gradient_transformation()
    poison = GRADS[0] | {"kernel": np.full_like(WEIGHT, np.nan)}
    halves = [jax.tree.map(lambda x, s=s: s * x, g) for g in GRADS for s in (0.5, 1.5)]
    subject.assert_reached(run(optax.apply_if_finite(tx, 2), grads=[poison, *halves])[0])


@pytest.mark.slow_except("muon-linen", "per_matrix-nnx")
@pytest.mark.parametrize(
    "box",
    [lambda x: x, nnx.Param, lambda x: nn.Partitioned(x, (None,) * x.ndim)],
    ids=["bare", "nnx", "linen"],
)
def test_partition_and_masked(subject, box):
    """The kernel and its bias are in different groups, so each sees the other masked."""
    params, grads = jax.tree.map(box, (PARAMS, GRADS))
    labels = jax.tree.map(lambda x: "partitioned" if x.ndim == 2 else "masked", params)
    parts = {"partitioned": subject.tx, "masked": optax.identity()}
    tx = optax.chain(
        optax.partition(parts, labels),
        optax.masked(subject.tx, jax.tree.map(lambda x: x.ndim == 1, params)),
    )
    state = tx.init(params)
    for gradient in grads:
        updates, state = tx.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    subject.assert_reached(dict(zip(sorted(PARAMS), jax.tree.leaves(params), strict=True)))


@pytest.mark.slow_except("recipe", "muon", "per_matrix")
def test_tree_map_params_finds_every_per_parameter_field(subject):
    marked = optax.tree_map_params(subject.tx, lambda _: "marked", subject.state)
    assert jax.tree.structure(marked) == jax.tree.structure(subject.state)
    for path, value in by_path(marked).items():
        assert isinstance(value, str) == bool(PARAMS.keys() & set(path.split("/"))), path


@pytest.fixture
def mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))):
        yield


@pytest.mark.slow_except("recipe")
def test_nnx_optimizer_with_sharding_metadata(subject, mesh):
    kernel_init = nnx.with_partitioning(lambda *_: jnp.array(WEIGHT), (None, "model"))
    bias_init = nnx.with_partitioning(lambda *_: jnp.array(PARAMS["bias"]), ("model",))
    model = nnx.Linear(6, 10, kernel_init=kernel_init, bias_init=bias_init, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, subject.tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, g):
        def loss(model):
            return jnp.vdot(model.kernel[...], g["kernel"]) + jnp.vdot(model.bias[...], g["bias"])

        optimizer.update(model, nnx.grad(loss)(model))

    for grads in GRADS:
        step(model, optimizer, grads)
    subject.assert_reached(nnx.state(model))
    assert set(mup.diagnostics(optimizer)) == set(mup.diagnostics(subject.state))


@pytest.mark.slow_except("per_matrix")
def test_train_state_with_partitioned_boxes(subject):
    def boxed(tree):
        return {path: nn.Partitioned(x, (None, "model")[-x.ndim :]) for path, x in tree.items()}

    state = TrainState.create(apply_fn=None, params=boxed(PARAMS), tx=subject.tx)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for grads in GRADS:
        state = step(state, boxed(grads))
    subject.assert_reached(nn.unbox(state.params))
    specs = jax.tree.leaves(nn.get_partition_spec(state.opt_state))
    for spec, x in zip(specs, jax.tree.leaves(state.opt_state), strict=True):
        assert len(spec) <= x.ndim


@pytest.mark.slow_except("muon-float64", "per_matrix-bfloat16")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64], ids=["bfloat16", "float64"])
def test_other_dtypes(subject, dtype):
    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # as on Colab
    with enable_x64(dtype == jnp.float64):
        params, grads = jax.tree.map(lambda x: jnp.asarray(x, dtype), (PARAMS, GRADS))
        start = jax.eval_shape(subject.tx.init, params)
        updates, _ = jax.eval_shape(subject.tx.update, grads[0], start, params)
        new, state = run(subject.tx, params, grads)
    chex.assert_trees_all_equal_dtypes(updates, params)
    chex.assert_trees_all_equal_dtypes(state, start)
    for path, x in new.items():
        assert ref.distance(x, ref.f64(subject.params[path])) < 4 * max(jnp.finfo(dtype).eps, 1e-4)


@pytest.mark.slow_except("muon-None", "recipe-bfloat16")
@pytest.mark.parametrize("mu_dtype", [None, jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["muon", "sso", "hyperball", "adamw", "fine_tune", "recipe"])
def test_bfloat16_params_with_float32_gradients(name, mu_dtype):
    tx = MAKERS[name](RATE, mu_dtype=mu_dtype)
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS)
    start = jax.eval_shape(tx.init, params)
    updates, state = jax.eval_shape(tx.update, GRADS[0], start, params)
    chex.assert_trees_all_equal_dtypes(updates, params)
    chex.assert_trees_all_equal_dtypes(state, start)
    for path, x in by_path(state).items():
        first_moment = "/mu/" in path or "/trace/" in path
        own = {"whitener": jnp.float16, "fingerprint": jnp.uint32}.get([*path.split("/"), ""][1])
        expected = own or (first_moment and mu_dtype) or jnp.float32
        assert x.dtype == expected or path.endswith(("count", "skipped"))


@pytest.mark.slow_except("recipe", "muon", "per_matrix")
def test_an_orbax_round_trip_gives_the_same_next_step(subject, tmp_path):
    saved = (subject.params, subject.state)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", optax.tree.zeros_like(saved))
    step = stepper(subject.tx)
    chex.assert_trees_all_equal(step(*restored, GRADS[0]), step(*saved, GRADS[0]))


def test_a_layout_function_survives_inject_hyperparams():
    layout = mup.Layout(lambda _: {"kernel": mup.Rule(frozen=True)})
    params, _ = run(optax.inject_hyperparams(mup.muon)(RATE, layout=layout))
    np.testing.assert_array_equal(params["kernel"], WEIGHT)


def test_inject_hyperparams_on_bfloat16_params_names_a_rate_rounded_to_one():
    tx = optax.inject_hyperparams(mup.adamw)(RATE, b2=0.999)
    with pytest.raises(ValueError, match=r"`b2`.*hyperparam_dtype"):
        tx.init(jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), PARAMS))


def test_a_masked_sibling_is_refused_until_the_layout_shows_it():
    params = {
        "proj": {"kernel": np.ones((6, 2, 5), np.float32), "bias": np.ones((2, 5), np.float32)}
    }
    mask = {"proj": {"kernel": True, "bias": False}}
    with pytest.raises(ValueError, match=r"`mup.Layout\(model=.* masked"):
        optax.masked(mup.sso(RATE), mask).init(params)
    state = optax.masked(mup.sso(RATE, layout=mup.Layout(model=params)), mask).init(params)
    assert mup.diagnostics(state)["proj/kernel"].v.shape == (10,)


def test_shards_inside_shard_map_are_refused(mesh):
    spec, part = jax.sharding.PartitionSpec("model"), mup.scale_by_msign()
    with pytest.raises(ValueError, match="outside `shard_map`"):
        jax.shard_map(lambda g: part.update(g, ())[0], in_specs=spec, out_specs=spec)(WEIGHT)
