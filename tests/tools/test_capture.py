"""What is captured from each kind of model, against values worked out by hand."""

import itertools
import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mup as mup

BATCHES = [jnp.ones((2, 3))] * 2
SGD = optax.sgd(0.1)
WIDTHS = (4, 16)


def ones(width):
    return {"w": jnp.ones(width)}


def total(params, batch):
    return params["w"].sum()


def layers(params, batch):
    w = params["w"]
    return {"mean": w.mean(), "fixed": batch, "sum $x$": w.sum(), "_faint": 1 + (w - 1) / len(w)}


def by_hand(**changes):
    given = {"batches": BATCHES, "optimizer": SGD, "widths": WIDTHS, "activations": layers}
    return mup.coord_check(ones, total, **given | changes)


def test_sizes_changes_slopes_and_the_verdict(tmp_path):
    report = by_hand()
    assert list(report) == ["mean", "fixed", "sum $x$", "_faint"]
    layer = report["sum $x$"]
    np.testing.assert_allclose(layer.size, np.outer(WIDTHS, [1, 0.9, 0.8]), rtol=1e-6)
    np.testing.assert_allclose(layer.change, np.outer(WIDTHS, [0, 0.1, 0.2]), rtol=1e-5)
    np.testing.assert_allclose(layer.change_slope, [np.nan, 1, 1], rtol=1e-5)
    assert report.offenders == {
        "sum $x$": "its size before training grows as width^+1.00",
        "_faint": "its change fades as width^-1.00",
    }
    assert str(report).endswith(report.verdict)
    assert "2 of 4 layers, from width 4 to 16. The first is sum $x$" in report.verdict

    labels = report.plot(tmp_path / "check.png").axes[-1].get_legend().get_texts()
    assert [label.get_text() for label in labels] == ["layers that pass", r"sum \$x\$", " _faint"]
    assert (tmp_path / "check.png").read_bytes().startswith(b"\x89PNG")


def test_neither_a_diverged_nor_a_frozen_model_passes():
    def mean(params, batch):
        return {"mean": params["w"].mean()}

    assert by_hand(activations=mean).passed
    for rate, message in ((0.0, "no layer changed"), (np.inf, "mean: its output is not finite")):
        report = by_hand(optimizer=optax.sgd(rate), activations=mean)
        assert not report.passed
        assert message in report.verdict
        assert report.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_cache_spares_the_widths_that_it_holds():
    cache, asked = {}, []
    first = by_hand(cache=cache)
    cache = {width: json.loads(json.dumps(layers)) for width, layers in cache.items()}
    second = by_hand(cache=cache, widths=(4, 8, 16), optimizer=lambda w: asked.append(w) or SGD)
    assert asked == [8]
    np.testing.assert_array_equal(second["mean"].change[::2], first["mean"].change)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x * self.param("scale", nn.initializers.constant(2), x.shape[-1:]), None


class Scanned(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width, kernel_init=nn.initializers.ones)(x)
        how = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        return nn.scan(nn.remat(Layer), **how)(name="layers")(x, None)[0]


def test_linen_inside_scan_remat_and_a_jit_that_has_already_run():
    def build(width):
        built = Scanned(width), Scanned(width).init(jax.random.key(0), BATCHES[0])
        loss(*built, BATCHES[0])
        return built

    loss = jax.jit(lambda model, params, x: model.apply(params, x).mean(), static_argnums=0)
    report = mup.coord_check(build, loss, BATCHES, SGD, widths=WIDTHS)
    first = {name: layer.size[0, 0] for name, layer in report.items()}
    assert list(first.items()) == [
        ("output logits", 3),
        ("Dense_0", 3),
        ("layers[0]", 6),
        ("layers[1]", 12),
        ("output", 12),
    ]


def test_linens_batch_statistics_are_not_trained():
    def build(width):
        model = nn.BatchNorm(use_running_average=True, use_bias=False, epsilon=0)
        return model, model.init(jax.random.key(0), jnp.ones((2, width)))

    def loss(model, params, _):
        return model.apply(params, jnp.ones((2, len(params["params"]["scale"])))).mean()

    report = mup.coord_check(build, loss, BATCHES, SGD, widths=WIDTHS)
    # Only the scale moves, by the rate over the width at each step.
    np.testing.assert_allclose(report["output"].change[0], [0, 0.1 / 4, 0.2 / 4], rtol=1e-5)


def test_a_model_that_ignores_its_width_is_refused():
    with pytest.raises(ValueError, match="same shapes at widths 4 and 16"):
        mup.coord_check(lambda _: ones(8), total, BATCHES, SGD, widths=WIDTHS, activations=layers)


class Stateful(nnx.Module):
    def __init__(self, width):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(3, width, kernel_init=nnx.initializers.ones, rngs=rngs)
        self.body = nnx.Sequential(nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def __call__(self, x):
        return self.body(nnx.remat(lambda layer, x: layer(x))(self.first, x))


def test_nnx_with_state_is_captured_and_left_as_it_was():
    models = {width: Stateful(width) for width in WIDTHS}
    report = mup.coord_check(models.get, lambda m, x: m(x).mean(), BATCHES, SGD, widths=WIDTHS)
    assert list(report) == ["first", "body/layers/0", "body/layers/1", "body", "output"]
    assert report["first"].size[:, 0].tolist() == [3, 3]
    assert report["output"].change[:, -1].all()
    assert type(models[4].first) is nnx.Linear
    assert not models[4].body.layers[0].bias[...].any()


def test_equinox_with_supplied_activations():
    def build(width):
        return eqx.nn.MLP(3, 1, width, 1, key=jax.random.key(0))

    def outputs(model, x):
        return {"output": jax.vmap(model)(x)}

    def loss(model, x):
        return outputs(model, x)["output"].mean()

    report = mup.coord_check(build, loss, BATCHES, SGD, widths=WIDTHS, activations=outputs, seeds=1)
    assert report["output"].size[1, 0] == pytest.approx(
        abs(loss(build(16), BATCHES[0]).item()), rel=1e-5
    )
    assert report["output"].change[:, -1].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": (8, 8)}, "two or more different widths"),
        ({"widths": (0, 8)}, "`widths` must be at least 1"),
        ({"batches": []}, "from 1 to 1000 batches"),
        ({"batches": itertools.repeat(BATCHES[0])}, "islice"),
        ({"batches": {"x": BATCHES[0]}}, "one batch for each step"),
        ({"tolerance": -1}, "`tolerance` must be positive"),
        ({"activations": None}, "Pass `activations`"),
        ({"depths": (2, 2)}, "two or more different depths"),
        ({"seeds": 0}, "`seeds` must be at least 1"),
        ({"infer": True}, "lambda layout"),
        ({"activations": total}, "must return a dict"),
        ({"activations": lambda p, _: {f"w{len(p['w'])}": p["w"]}}, "at only one of the widths"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        by_hand(**changes)
