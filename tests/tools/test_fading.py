"""The coordinate check on layers that start small: by a fault, or rightly."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup

KEY, ADAMW = jax.random.key(0), functools.partial(mup.adamw, 0.05)
TOKENS = np.random.default_rng(0).integers(0, 32, (20, 8, 16))


def loss(model, params, tokens):
    logits = model.apply(params, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, (tokens + 1) % 32).mean()


class Model(nn.Module):
    width: int
    middle: object

    @nn.compact
    def __call__(self, tokens):
        x = nn.RMSNorm()(nn.Embed(32, self.width)(tokens))
        return nn.Dense(40, name="head")(nn.RMSNorm()(self.middle(x, self.width)))


def check(middle, infer=False, steps=5):
    """Without `infer` the layout is read from names, and so cancels no constant."""

    def build(width):
        model = Model(width, middle)
        params = jax.jit(model.init)(KEY, TOKENS[0])
        return model, params if infer else mup.initialize(KEY, params)

    tx = ADAMW if infer else ADAMW()
    return mup.coord_check(build, loss, TOKENS[:steps], tx, widths=(32, 512), infer=infer)


class NormedWhole(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        v = self.param("kernel", nn.initializers.lecun_normal(), (width, width))
        return x @ (self.param("scale", nn.initializers.ones, width) * v / jnp.linalg.norm(v))


def normed_whole(x, width):
    return NormedWhole(name="normed")(x)


def hidden(x, width):
    return nn.Dense(width, name="next")(nn.relu(nn.Dense(width)(x) * width**-0.5))


def branch(x, width):
    return x + nn.Dense(width)(nn.relu(nn.Dense(width)(x))) * width**-0.5


def attend(x, heads):
    """With two heads, the constant is the one that muP asks for, and attention starts even."""
    return nn.MultiHeadAttention(heads, name="wide")(x, x * (32 / x.shape[-1]) ** 0.5, x)


def attention_branch(x, width):
    return x + attend(x, 2) * width**-0.5


def key_of_more_heads(x, width):
    return x + attend(x, width // 16)


@pytest.mark.slow_except("branch-branch")
@pytest.mark.parametrize(
    ("middle", "first"),
    [
        (normed_whole, "normed"),
        (hidden, "next"),
        (branch, "branch"),
        (attention_branch, "branch"),
        (key_of_more_heads, "wide/key"),
    ],
)
def test_a_layer_that_fades_fails(middle, first):
    report = check(middle)
    assert report.status == "failed", report
    assert f"The first is {first}: its size before training fades" in report.verdict
    assert report[first].size_slope[0] < -0.35


def bottleneck(x, width):
    return nn.Dense(width, name="wide")(nn.relu(nn.Dense(8)(x)))


def even_attention(x, width):
    return x + attend(x, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("middle", "steps"), [(bottleneck, 5), (even_attention, 20)])
def test_a_layer_that_inherits_a_small_start_passes(middle, steps):
    report = check(middle, steps=steps)
    assert report["wide"].size_slope[0] < -0.15, report
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("middle", [hidden, branch])
def test_a_traced_layout_cancels_the_constant(middle):
    report = check(middle, infer=True)
    assert report.passed, report


def test_a_users_own_activations_may_start_small_only_if_they_do_not_widen():
    def layers(w, _):
        return {"wide": w["start"] / len(w["start"]) ** 0.5 + w["step"]}

    def verdict(activations):
        return mup.coord_check(
            lambda width: {"start": jnp.ones(width), "step": jnp.zeros(width)},
            lambda w, _: w["step"].sum(),
            [0.0],
            optax.sgd(10.0),
            widths=(4, 16),
            activations=activations,
        )

    assert verdict(layers).offenders == {"wide": "its size before training fades as width^-0.50"}
    assert verdict(lambda *x: {"fixed": layers(*x)["wide"].mean()}).passed


def test_a_cache_without_the_new_rows_is_extended():
    row = {"sizes": [[1, 1]], "changes": [[0, 1]]}
    new = row | {"entries": 16, "inputs": [1]}
    cache = {4: {"layer": row}, 16: {"layer": new, "branch": new}}
    report = mup.coord_check(None, None, [0], None, widths=cache, cache=cache)
    assert (list(report), report.status) == (["layer"], "passed")


def grouped(x, width):
    return nn.Conv(width, 3, feature_group_count=width // 16, name="grouped")(x)


@pytest.mark.slow
def test_a_convolution_that_gains_groups_is_named_and_passes_when_traced():
    report = check(grouped)
    assert "grouped/kernel goes from 2 to 32 groups" in report.verdict, report
    assert "noise" not in report.verdict
    assert check(grouped, infer=True).passed


class VisionTransformer(nn.Module):
    width: int
    patch: int

    @nn.compact
    def __call__(self, images):
        window, count = (self.patch, self.patch), len(images)
        x = nn.Conv(self.width, window, window, name="patches")(images).reshape(
            count, -1, self.width
        )
        token = self.param("cls", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (count, 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        x += nn.MultiHeadAttention(self.width // 32)(nn.LayerNorm()(x))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(self.width)(nn.LayerNorm()(x))))
        return nn.Dense(10)(nn.LayerNorm()(x)[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("patch", "name"), [(16, "adamw"), (4, "muon")])
def test_a_vision_transformer_passes(patch, name):
    rng = np.random.default_rng(0)
    labels, classes = rng.integers(0, 10, (5, 16)), rng.normal(size=(10, 2 * patch, 2 * patch, 3))
    images = (classes[labels] + rng.normal(size=classes[labels].shape)).astype(np.float32)

    def build(width):
        model = VisionTransformer(width, patch)
        return model, jax.jit(model.init)(KEY, images[0])

    def loss(model, params, batch):
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    batches, tx = zip(images, labels, strict=True), functools.partial(getattr(mup, name), 0.05)
    report = mup.coord_check(build, loss, batches, tx, widths=(64, 1024), infer=True)
    assert report.passed, report
    assert abs(report["patches"].size_slope[0]) < 0.05
