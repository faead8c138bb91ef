"""The check on a transformer over a 16-fold range of width, with and without muP."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mup as mup
from optax_mup._lab.data import text

HEADS = {f"{name}/kernel": mup.Rule(split_out="heads") for name in ("query", "key", "value")}

pytestmark = pytest.mark.xdist_group("slopes")


class Logits(nn.Module):
    power: float

    def __call__(self, query, key):
        return jnp.einsum("bthk,bshk->bhts", query, key) / query.shape[-1] ** self.power


class Transformer(nn.Module):
    """A `power` of 1 is muP's attention, and 0.5 the usual one."""

    width: int
    heads: int
    power: float = 1

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, self.width)(tokens)
        normed, project = nn.RMSNorm()(x), functools.partial(nn.DenseGeneral, use_bias=False)
        heads = (self.heads, self.width // self.heads)
        query, key, value = (
            project(heads, name=name)(normed) for name in ("query", "key", "value")
        )
        logits = Logits(self.power, name="attention_logits")(query, key)
        weights = nn.softmax(jnp.where(jnp.tri(tokens.shape[1], dtype=bool), logits, -jnp.inf))
        x += project(self.width, (-2, -1), name="out")(
            jnp.einsum("bhts,bshk->bthk", weights, value)
        )
        x += nn.Dense(self.width, name="down")(nn.gelu(nn.Dense(self.width, name="up")(x)))
        return nn.Dense(256, use_bias=False, name="head")(nn.RMSNorm()(x))


def loss(model, params, tokens):
    logits = model.apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@functools.cache
def corpus():
    return text.load(None, 32)


@functools.cache
def standard(width, heads):
    return jax.jit(Transformer(width, heads).init)(jax.random.key(0), jnp.zeros((1, 4), int))


@functools.cache
def in_mup(width, heads, split=False):
    return mup.initialize(
        jax.random.key(0), standard(width, heads), layout=HEADS if split else None
    )


def check(tx, params=in_mup, heads=None, power=1, widths=(32, 512), steps=5, seeds=1):
    """Without `heads`, the model gains heads as it widens. With it, they widen too."""

    def build(width):
        count = heads or width // 16
        return Transformer(width, count, power), params(width, count)

    batches = [corpus().batch(0, step, 8, 32) for step in range(steps)]
    return mup.coord_check(build, loss, batches, tx, widths=widths, seeds=seeds)


OPTIMIZERS = {
    "sso": mup.sso(0.05),
    "muon_sphere": mup.muon_sphere(0.05),
    "muon": mup.muon(0.05),
    "post_clip": mup.muon(0.05, constraint="post_clip"),
    "pre_decay": mup.muon(0.05, constraint="pre_decay"),
    "hyperball": mup.hyperball(0.05),
    "adamw": mup.adamw(0.05),
}


def assert_in_mup(report, logits):
    """`logits` are the layers that start at a slope of -0.5."""
    assert report.passed, report
    assert len(report) == 16
    logits = (*logits, *(name.replace("_", " ") for name in logits), "output logits")
    for name, layer in report.items():
        assert layer.size_slope[0] == pytest.approx(-0.5 * (name in logits), abs=0.15), name
        assert layer.size_slope.max() <= 0.15, name
        assert abs(layer.change_slope[-1]) <= 0.15, name


@pytest.mark.slow_except("adamw")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_our_optimizers_pass(name):
    assert_in_mup(check(OPTIMIZERS[name]), ("head", "output"))


@pytest.mark.slow
def test_split_heads_pass():
    """In heads that widen, the logits need wider models and more training to forget their start."""
    tx, params = mup.sso(0.1, layout=HEADS), functools.partial(in_mup, split=True)
    report = check(tx, params, heads=2, widths=(64, 1024), steps=10)
    assert_in_mup(report, ("attention_logits", "head", "output"))


@pytest.mark.slow
def test_plain_adamw_is_flagged():
    report = check(optax.adamw(1e-3), standard, power=0.5)
    assert not report.passed
    assert {"query", "attention_logits", "down"} <= report.offenders.keys()
    assert report["down"].change_slope[-1] > 0.5


@pytest.mark.slow
def test_heads_that_widen_need_mup_attention():
    right, usual = (check(OPTIMIZERS["adamw"], heads=2, power=power) for power in (1, 0.5))
    assert right.passed, right
    assert "attention logits still fades" in right.verdict
    assert usual.status == "failed"
    assert list(usual.offenders)[:2] == ["attention logits", "attention_logits"]
