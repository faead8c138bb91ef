"""`mup.sweep`: its verdicts on made-up losses, and its runs against loops written by hand."""

import functools
import itertools
import json
import math
import os
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup
from optax_mup._tools.sweep import data, trainer
from optax_mup._tools.sweep.result import fit_optimum
from optax_mup._tools.sweep.saved import Saved

KEY, RATES = jax.random.key(0), (0.01, 0.02, 0.04, 0.08, 0.16)
BATCHES = np.random.default_rng(0).standard_normal((20, 16, 4)).astype(np.float32)
sweep = functools.partial(mup.sweep, progress=False)


def made_up(best, **given):
    """A sweep of parabolas, whose vertex is `best(*size)`."""

    def train(*size, learning_rate, seed):
        return 1 + seed + math.log(learning_rate / best(*size)) ** 2

    return sweep(train=train, **{"learning_rates": RATES} | given)


def test_the_optimum_of_a_parabola_and_of_curves_with_none():
    rates = [0.01, 0.02, 0.05, 0.1]
    losses = [1 + math.log(rate / 0.03) ** 2 for rate in rates]
    assert fit_optimum(rates, [*losses[:3], math.inf]) == pytest.approx((0.03, 1, True))
    assert fit_optimum(rates, [4, 3, 2, 1]) == (0.1, 1, False)
    assert fit_optimum(rates, [2, 1, math.inf, math.inf]) == (0.02, 1, False)
    assert math.isnan(fit_optimum(rates, [math.inf] * 4).learning_rate)


@pytest.mark.parametrize(
    ("best", "given", "status", "words"),
    [
        (lambda w: 0.1 * w**-0.25, {}, "steady", "factor of 1.41. It is 0.025 at width 256."),
        (lambda w: 6.4 / w, {}, "drifts", "from 0.1 at width 64 to 0.025 at width 256"),
        (lambda w: 6 / w, {"widths": (64, 96)}, "drifts", "to 0.0625 at width 96"),
        (lambda w: 2 / w, {}, "drifts", "the lowest tried, at width 256. Add 0.005 to"),
        (lambda w: 1, {}, "edge", "highest tried, at width 64 and width 128 and width 256. Add"),
        (lambda w: 0.03, {"widths": [64]}, "inconclusive", "0.03 at width 64. Add a size"),
        (lambda w, d: 0.1 / d, {"depths": (1, 4)}, "drifts", "0.1 at depth 1 to 0.025 at depth 4"),
        (lambda w, d: 0.03, {"depths": (1, 4)}, "steady", "at width 256, depth 1."),
        (lambda w: math.nan, {}, "inconclusive", "Every run diverged at width 64."),
    ],
)
def test_verdicts(best, given, status, words):
    result = made_up(best, **given)
    assert (result.status, words in result.verdict) == (status, True), result
    assert str(result).endswith(result.verdict)


def test_seeds_are_averaged_and_depths_are_tried_at_the_least_width():
    result = made_up(lambda *_: 0.04, widths=(16, 8), depths=(3, 1), seeds=2)
    assert list(result.losses) == [(8, 1), (16, 1), (8, 3)]
    assert result.optima[8, 3] == pytest.approx((0.04, 1.5, True))
    with pytest.raises(ValueError, match="made by `train`"):
        result.transfer()


@pytest.mark.parametrize("best", [0.03, math.nan])
def test_the_plot(best, tmp_path):
    result = made_up(lambda _: best)
    figure = result.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    assert list(lines["width 128"].get_ydata()) == result.losses[128]


def test_the_progress_bar(capsys):
    made_up(lambda _: 0.03)
    assert capsys.readouterr() == ("", "")
    made_up(lambda _: 0.03, progress=True)
    assert "15/15" in capsys.readouterr().err


def build(width):
    shapes = {"first": (4, width), "hidden": (width, width), "last": (width, 4)}
    return {name: jax.random.normal(KEY, shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


def loss(p, x):
    return jnp.mean((jnp.tanh(jnp.tanh(x @ p["first"]) @ p["hidden"]) @ p["last"] - x) ** 2)


def by_hand(loss, params, batches, seed=0, **arguments):
    params, tx, _ = mup.prepare(jax.random.key(seed), loss, params, batches[0], **arguments)

    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = tx.init(params), []
    for batch in batches:
        params, state, value = step(params, state, batch)
        losses.append(value)
    return params, np.array(losses)


@pytest.fixture
def traces(monkeypatch):
    """An entry for each time that a training step is traced."""
    found, step = [], trainer.Trainer._sweep_step
    monkeypatch.setattr(trainer.Trainer, "_sweep_step", lambda *x: found.append(1) or step(*x))
    return found


def test_the_runs_are_those_of_prepare_and_share_one_trace(traces):
    options = {"weight_decay": 0.5, "rules": {"last": {"lr_multiplier": 0.5}}}
    result = sweep(build, loss, BATCHES, widths=[8], **options)
    assert result.learning_rates == [0.02, 0.04, 0.08, 0.16, 0.32]
    assert len(traces) == 1
    _, losses = by_hand(loss, build(8), BATCHES, steps=20, learning_rate=0.04, **options)
    assert result.losses[8][1] == pytest.approx(losses[-2:].mean(), 1e-3)


@pytest.mark.slow
def test_seeds_held_out_batches_and_a_weakly_typed_parameter(traces):
    def scaled(p, x):
        return loss(p, x * p["gain"])

    def with_gain(width):
        return build(width) | {"gain": jnp.asarray(1.0)}

    held_out = [BATCHES[0] / 2, BATCHES[1, :4] / 2]
    given = {"widths": (8, 16), "learning_rates": (0.02, 0.04), "held_out": held_out, "seeds": 2}
    result = sweep(with_gain, scaled, BATCHES, **given)
    assert len(traces) == 2
    runs = [
        by_hand(scaled, with_gain(16), BATCHES, i, steps=20, learning_rate=0.04) for i in (0, 1)
    ]
    losses = [scaled(params, np.concatenate(held_out)) for params, _ in runs]
    assert losses[0] != losses[1]
    assert result.losses[16][1] == pytest.approx(np.mean(losses), 1e-3)


class Stateful(nnx.Module):
    def __init__(self, width):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, width, rngs=rngs), nnx.Linear(width, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


@pytest.mark.slow
def test_nnx_carries_its_statistics_and_streams_and_is_judged_in_eval_mode(traces):
    def loss(model, x):
        return jnp.mean((model(x) - x) ** 2)

    given = Stateful(8)
    options = {"widths": [8], "learning_rates": (0.02, 0.04), "held_out": BATCHES[:1]}
    result = sweep(lambda _: given, loss, BATCHES, **options)
    assert len(traces) == 1
    assert not given.norm.mean[...].any()

    model, tx, _ = mup.prepare(KEY, loss, Stateful(8), BATCHES[0], steps=20, learning_rate=0.04)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, x: optimizer.update(model, nnx.grad(loss)(model, x)))
    for x in BATCHES:
        step(model, optimizer, x)
    model.eval()
    assert result.losses[8][1] == pytest.approx(float(loss(model, BATCHES[0])), 1e-3)


class Linen(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, training):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Dense(self.width)(x)))
        return nn.Dense(4)(nn.Dropout(0.1, deterministic=not training)(x))


def linen(width):
    return Linen(width), Linen(width).init(KEY, BATCHES[0], False)


def linen_loss(model, variables, batch):
    x, key = batch
    rngs = None if key is None else {"dropout": key}
    y, _ = model.apply(variables, x, key is not None, rngs=rngs, mutable="batch_stats")
    return jnp.mean((y - x) ** 2)


def equinox(width):
    layers = [eqx.nn.Linear(4, width, key=KEY), eqx.nn.BatchNorm(width, "batch", mode="batch")]
    layers += [eqx.nn.Lambda(jax.nn.relu), eqx.nn.Linear(width, 4, key=KEY)]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


def equinox_loss(model, state, batch):
    y, _ = jax.vmap(model, (0, None), (0, None), axis_name="batch")(batch[0], state)
    return jnp.mean((y - batch[0]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "loss"), [(linen, linen_loss), (equinox, equinox_loss)])
def test_other_frameworks_with_batch_norm_learn_and_resume(build, loss, tmp_path, traces):
    def batch(step):
        return BATCHES[step % 20], jax.random.fold_in(KEY, step)

    given = {"widths": [16], "learning_rates": (1e-5, 0.05), "held_out": [(BATCHES[0], None)]}
    first, again = (
        sweep(build, loss, batch, steps=100, path=tmp_path / "sweep.json", **given) for _ in "12"
    )
    assert first.losses[16][1] < first.losses[16][0] / 4
    assert (again.losses, len(traces)) == (first.losses, 1)


@pytest.mark.slow
def test_a_sharded_model_compiles_once(caplog):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")

    def sharded(width):
        return jax.device_put(build(width), jax.NamedSharding(mesh, jax.P("x")))

    given = {"widths": [8], "learning_rates": (0.02, 0.04)}
    with jax.log_compiles():
        result = sweep(sharded, loss, BATCHES, **given)
    assert caplog.text.count("Compiling jit(_sweep_step)") == 1
    assert result.losses[8] == pytest.approx(sweep(build, loss, BATCHES, **given).losses[8], 1e-2)


def reusing_its_buffer():
    buffer = np.empty_like(BATCHES[0])
    for buffer[:] in BATCHES[:3]:
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(BATCHES[:3]),
        lambda: jnp.asarray(BATCHES[:3]),
        lambda: itertools.cycle(BATCHES[:3]),
        lambda: lambda step: BATCHES[step % 3],
        reusing_its_buffer,
    ],
)
def test_every_kind_of_batches_can_be_read_again(make):
    steps, batch, _ = data.read(make(), 5, None)
    for _ in range(2):
        np.testing.assert_array_equal([batch(i) for i in range(steps)], BATCHES[[0, 1, 2, 0, 1]])


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Replaces training by a parabola that diverges above a rate of 0.2, and lists the runs."""
    made = []

    def run(_, rate, seed, advance):
        made.append((rate, seed))
        return math.nan if rate > 0.2 else 1 + math.log(rate / 0.05) ** 2

    monkeypatch.setattr(trainer.Trainer, "run", run)
    monkeypatch.chdir(tmp_path)
    return made


def saving(**changes):
    given = {"build": build, "loss": loss, "batches": BATCHES, "widths": (4, 8)}
    return sweep(**given | {"path": "runs/sweep.json"} | changes)


def test_the_arguments_of_the_large_run(runs):
    result = saving(weight_decay=0.1)
    same = {"steps": 20, "learning_rate": 0.05, "weight_decay": 0.1}
    assert result.transfer() == pytest.approx(same)
    longer = mup.transfer(0.05, steps=(20, 640), batch_size=(16, 64), weight_decay=0.1)
    assert result.transfer(steps=640, batch_size=(16, 64)) == pytest.approx(same | longer)
    with pytest.warns(UserWarning, match="highest tried"):
        assert saving(learning_rates=(0.01, 0.02), path=None).transfer()["learning_rate"] == 0.02
    with pytest.raises(ValueError, match="Every run diverged"):
        saving(learning_rates=[1], path=None).transfer()


@pytest.mark.filterwarnings("error")
def test_it_resumes_after_a_kill_in_the_middle_of_a_write(runs, monkeypatch):
    replace = os.replace

    def killed(*paths):
        if len(runs) == 7:
            raise KeyboardInterrupt
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", killed)
        with pytest.raises(KeyboardInterrupt):
            saving()
    assert os.listdir("runs") == ["sweep.json"]
    result = saving()
    assert len(runs) == 7 + 4
    assert result.losses[4][-1] == math.inf
    assert "diverged" in str(result)
    json.loads(Path("runs/sweep.json").read_text(), parse_constant=pytest.fail)

    runs.clear()
    assert saving().losses == result.losses
    saving(widths=[8], learning_rates=(0.04, 0.05), seeds=2)
    assert runs == [(0.05, 0), (0.04, 1), (0.05, 1)]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"steps": 19}, "steps, batches, momentum"),
        ({"batches": np.concatenate([BATCHES[:-1], BATCHES[:1]])}, "batches"),
        ({"held_out": BATCHES[:1]}, "model or loss, held_out"),
        ({"loss": lambda p, x: loss(p, 1.01 * x)}, "model or loss"),
        ({"build": lambda width: build(width) | {"last": jnp.ones((width, 4))}}, "model or loss"),
        ({"rules": {"last": {"frozen": True}}}, "rules"),
        ({"momentum": optax.linear_schedule(0.8, 0.95, 10)}, "momentum"),
    ],
)
def test_runs_of_other_settings_are_kept_apart(runs, changes, named):
    def first():
        return {"momentum": optax.linear_schedule(0.8, 0.9, 10), "learning_rates": [0.1]}

    saving(**first())
    with pytest.warns(UserWarning, match=f"differ from these in: {named}\\."):
        saving(**first() | changes)
    assert len(runs) == 4
    saving(**first())
    saving(**first() | changes)
    assert len(runs) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ("[1]", "not a sweep's"), ('{"optax_mup_sweep": 2}', "has format 2")],
)
def test_a_file_that_cannot_be_read_is_left_alone(runs, content, message):
    Path("other.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        saving(path="other.json")
    assert (Path("other.json").read_text(), runs) == (content, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"build": build(4)}, "a function from a width"),
        ({"build": lambda _: build(4)}, "same shapes at widths 4 and 8"),
        ({"build": Linen}, "returned no parameters"),
        ({"batches": iter(BATCHES)}, "pass `steps`"),
        ({"batches": iter([]), "steps": 5}, "make a new one"),
        ({"batches": (BATCHES, BATCHES)}, "zip"),
        ({"batches": {"x": BATCHES}}, "list of batches"),
        ({"batches": lambda _: np.random.default_rng().random(3), "steps": 5}, "Seed the draw"),
        ({"held_out": BATCHES[0]}, r"such as `\[batch\]`"),
        ({"held_out": itertools.repeat(0.0)}, "islice"),
        ({"widths": 8}, "`widths` must be a list"),
        ({"learning_rates": []}, "`learning_rates` must be a list"),
        ({"learning_rates": [0, 1]}, "must be positive"),
        ({"learning_rates": [30]}, "would erase the weights"),
        ({"learning_rate": 0.1}, "as `learning_rates`"),
        ({"pretrained": True}, "pass `train`"),
        ({"wieght_decay": 0.1}, "wieght_decay"),
        ({"train": print}, "Leave out `build`"),
        ({"path": "."}, "is a folder"),
        ({"path": "gs://mine/sweep.json"}, "must be on a disk"),
    ],
)
def test_bad_arguments(runs, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        saving(**changes)
    assert (runs, os.listdir()) == ([], [])


def test_a_file_of_format_1_opens(tmp_path):
    (path := tmp_path / "sweep.json").write_text(
        '{"optax_mup_sweep": 1, "groups": [{"settings": {"size": [8]}, "runs": ['
        '{"learning_rate": 0.1, "seed": 0, "loss": 2.5}, '
        '{"learning_rate": 1.0, "seed": 0, "loss": null}]}]}'
    )
    assert Saved(path).losses({"size": [8]}) == {(0.1, 0): 2.5, (1.0, 0): math.inf}
