import functools

import jax
import numpy as np
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.train.paths import by_path
from tests import references as ref
from tests.helpers import step_once, stepper

PARAMS = {
    "w": ref.gaussian(12, 20) / 8,
    "embedding": ref.gaussian(7, 12),
    "head": ref.gaussian(12, 7) / 12,
    "scale": np.ones(12, np.float32),
}
MULTIPLIERS = {"w": 0.5, "embedding": 3.0}
RULES = {"head": {"scale": 2.0}} | {path: {"lr_multiplier": x} for path, x in MULTIPLIERS.items()}


def gradients(step):
    return {path: ref.gaussian(*x.shape, seed=step + 1) for path, x in PARAMS.items()}


def run(tx, steps=3):
    params, state, step = PARAMS, tx.init(PARAMS), stepper(tx)
    for i in range(steps):
        params, state = step(params, state, gradients(i))
    return params


def schedule(step):
    return 0.1 / (1 + step)


def reference(muon_paths, decay, decayed, steps=3):
    """Nesterov Muon on some paths and plain muP Adam on the rest, in float64."""
    factor = {"w": 1 / 12, "embedding": 1, "head": 2 / 12, "scale": 1}
    params = {}
    for path, w in PARAMS.items():
        w, m, v = ref.f64(w), 0, 0
        for t in range(steps):
            g = ref.f64(gradients(t)[path])
            if path in muon_paths:
                m = 0.9 * m + g
                direction = ref.unit(w) * ref.msign(g + 0.9 * m)
            else:
                m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
                adam = m / (1 - 0.9 ** (t + 1)) / np.sqrt(v / (1 - 0.95 ** (t + 1)))
                direction = factor[path] * adam
            rate = schedule(t) * MULTIPLIERS.get(path, 1)
            w = w - rate * (direction + decay * (path in decayed) * w)
        params[path] = w
    return params


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_steps_schedule_and_decay_mask_follow_the_equations(name):
    mask = {path: path != "scale" for path in PARAMS}
    make = functools.partial(mup.muon, ns_steps=10) if name == "muon" else mup.adamw
    params = run(make(schedule, weight_decay=0.3, mask=mask, layout=RULES))
    expected = reference(["w"] if name == "muon" else [], 0.3, ["w", "embedding", "head"])
    for path, x in params.items():
        assert ref.distance(x - PARAMS[path], expected[path] - PARAMS[path]) < 1e-4, path


@pytest.mark.slow_except("hyperball")
@pytest.mark.parametrize(
    ("optimizer", "parts"),
    [
        (mup.sso, [mup.spectral_sphere_retract(0.1)]),
        (mup.muon_sphere, [mup.spectral_sphere_retract(0.1, solver="none")]),
        (mup.hyperball, [mup.renormalize("initial", norm="rms")]),
        (functools.partial(mup.muon, constraint="post_clip"), [mup.spectral_post_clip()]),
        (functools.partial(mup.muon, constraint="pre_decay"), [mup.spectral_pre_decay(0.1, 0.5)]),
    ],
    ids=["sso", "muon_sphere", "hyperball", "post_clip", "pre_decay"],
)
def test_a_ready_optimizer_is_its_chain(optimizer, parts):
    sized = [] if optimizer in (mup.sso, mup.muon_sphere) else [mup.scale_by_msign()]
    momentum, descend = optax.trace(0.9, nesterov=True), optax.scale_by_learning_rate(0.1)
    by_hand = run(optax.chain(momentum, *sized, descend, *parts))
    for path, x in run(optimizer(0.1, others="steepest")).items():
        np.testing.assert_allclose(x, by_hand[path], atol=1e-5, err_msg=path)


def test_adam_outside_mup_units_keeps_the_scale_and_the_multiplier():
    """Adam's first step is the gradient's sign, which muP units would divide by the fan-in."""
    layout = mup.Layout({"w": {"scale": 2, "lr_multiplier": 3}}, step_scaling="optax")
    grads = {"w": np.float32([[1, -2], [-3, 4]])}
    new, _ = step_once(mup.adamw(0.1, layout=layout), {"w": 0 * grads["w"]}, grads)
    np.testing.assert_allclose(new["w"], -0.1 * 2 * 3 * np.sign(grads["w"]), rtol=1e-5)


def test_half_precision_gradients_are_widened_before_they_are_squared():
    """In float16, the square of this gradient is 0."""
    params, grads = ({"scale": np.float16([x, -x])} for x in (1, 1e-5))
    new, _ = step_once(mup.adamw(0.125), params, grads)
    np.testing.assert_allclose(new["scale"], [0.875, -0.875], rtol=1e-3)


def test_hyperball_keeps_the_initial_rms():
    params = run(mup.hyperball(0.3))
    assert ref.rms(params["w"]) == pytest.approx(ref.rms(PARAMS["w"]), rel=1e-5)
    assert ref.distance(params["w"], PARAMS["w"]) > 0.2


def test_under_pre_decay_the_leaves_that_adam_steps_are_clipped():
    params = {"scale": np.float32([1.95, 0.5])}
    new, _ = step_once(mup.muon(0.1, constraint="pre_decay"), params, {"scale": -params["scale"]})
    np.testing.assert_allclose(new["scale"], [2.0, 0.6], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [mup.muon(0.03), mup.hyperball(0.03), mup.muon_sphere(0.03), mup.adamw(0.1)],
    ids=["muon", "hyperball", "muon_sphere", "adamw"],
)
def test_a_learning_rate_is_enough_to_train(task, tx):
    history = list(task.run(tx, 60, radius=2.0))
    losses = [loss for loss, *_ in history]
    assert np.mean(losses[-10:]) < 0.55 * losses[0]
    start, end = by_path(task.params(2.0)), by_path(history[-1][2])
    assert all(ref.distance(end[path], start[path]) > 0.01 for path in start)


def test_optimizer_states_keep_their_format():
    """Checkpoints address a state by these paths, so a change needs a step in `upgrade_state`."""
    params = {"w": PARAMS["w"], "scale": PARAMS["scale"]}

    def layout(tx):
        state = by_path(jax.eval_shape(tx.init, params))
        return {path: x.shape for path, x in state.items()}

    averages = {
        "0/inner_states/adam/inner_state/count": (),
        "0/inner_states/adam/inner_state/mu/scale": (12,),
        "0/inner_states/adam/inner_state/nu/scale": (12,),
        "0/inner_states/momentum/inner_state/trace/w": (12, 20),
        "2/count": (),
    }
    numbers = {f"4/{field}/{path}": () for field in ("bound", "norm") for path in params}
    vectors = {"4/count": (), "4/u/w": (12,), "4/v/w": (20,), "4/u/scale": (), "4/v/scale": ()}
    solver = {f"4/{field}/{path}": () for field in ("multiplier", "residual") for path in params}
    assert layout(mup.muon(0.1)) == averages
    assert layout(mup.hyperball(0.1)) == averages | numbers | {"4/count": ()}
    assert layout(mup.muon(0.1, constraint="post_clip")) == averages | numbers | vectors
    assert layout(mup.sso(0.1)) == averages | numbers | vectors | solver


@pytest.mark.slow_except("muon")
@pytest.mark.parametrize(
    "make",
    [mup.muon, mup.sso, mup.hyperball, functools.partial(mup.recipe, weight_decay=0.0)],
    ids=["muon", "sso", "hyperball", "recipe"],
)
def test_an_expert_with_no_gradient_rests_at_once_and_keeps_its_momentum(make):
    """Expert 1 and the second fused piece go idle at step 12. Expert 2 skips every third."""
    layout = {"experts": mup.Rule(in_axes=1, out_axes=2), "fused": mup.Rule(split_out=(8, 8))}
    params = {"experts": ref.gaussian(3, 8, 8) / 4, "fused": ref.gaussian(8, 16) / 4}
    tx = make(0.05 if make in (mup.muon, mup.sso, mup.hyperball) else 60, layout=layout)
    step, state, moves, momentum = stepper(tx), tx.init(params), [], 0
    for i in range(33):
        grads = {path: ref.gaussian(*x.shape, seed=i) / 100 for path, x in params.items()}
        grads["experts"][1] *= i < 12
        grads["fused"][:, 8:] *= i < 12
        grads["experts"][2] *= i % 3 != 0
        old, (params, state) = params, step(params, state, grads)
        change = {path: ref.f64(x) - ref.f64(old[path]) for path, x in params.items()}
        moves.append(ref.norm([*change["experts"], *np.split(change["fused"], 2, axis=1)]))
        momentum = 0.9 * momentum + ref.f64(grads["experts"])
    count, moves = np.arange(33), np.array(moves)
    busy = np.transpose([count >= 0, count < 12, count % 3 != 0, count >= 0, count < 12])
    assert moves[busy].min() > 0.01
    assert moves[~busy].max() < 1e-4
    np.testing.assert_allclose(optax.tree.get(state, "trace")["experts"], momentum, atol=1e-7)
