"""The coordinate check's verdicts: on made-up measurements, and on unedited models."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import optax_mup as mup
from benchmarks.transformer import Transformer, cross_entropy
from optax_mup._lab.data import text

KEY, ADAMW = jax.random.key(0), functools.partial(mup.adamw, 0.05)
TOKENS = jax.random.randint(KEY, (5, 8, 17), 0, 32)
SHARED = ("embedding", "attention logits", "stream", "output logits")


def made_up(changes, **facts):
    """The verdict on one layer of constant size, whose change is given by width and seed."""

    def row(own):
        return {"sizes": [[1, 1]] * len(own), "changes": [[0, x] for x in own], **facts}

    cache = {width: {"layer": row(own)} for width, own in changes.items()}
    return mup.coord_check(None, None, [0], None, widths=changes, cache=cache)


def test_the_error_bar_is_students_interval():
    narrow, wide = np.exp([[0, 0.1, 0.3], [0.2, 0.3, 0.5]])
    interval = stats.ttest_ind(np.log(wide), np.log(narrow)).confidence_interval()
    layer = made_up({16: narrow, 256: wide})["layer"]
    half = (interval.high - interval.low) / 2 / np.log(16)
    assert layer.change_slope[-1] == pytest.approx(0.2 / np.log(16))
    assert layer.change_error[-1] == pytest.approx(half, 0.01)


def test_noise_seldom_fails_a_right_layer_or_passes_a_wrong_one():
    def statuses(slope):
        noise = np.exp(0.3 * np.random.default_rng(0).standard_normal((300, 2, 3)))
        return [made_up({32: a, 512: 16**slope * b}).status for a, b in noise]

    right, wrong = statuses(0), statuses(0.5)
    assert right.count("failed") == wrong.count("passed") == 0
    assert right.count("inconclusive") > 0
    assert min(right.count("passed"), wrong.count("failed")) > 200


def test_a_slope_that_levels_off_is_inconclusive():
    report = made_up({16: [1, 1], 64: [2, 2], 256: [2, 2]})
    assert (report.status, report.passed, report.offenders) == ("inconclusive", False, {})
    assert "not from width 64 on" in report.doubts["layer"]
    assert report.verdict.endswith("Start from a larger size.")


def test_a_cache_of_the_release_is_read_and_extended():
    old = {"size": [1.0, 0.9], "change": [0.0, 0.1]}
    cache = {4: {"mean": old}, 8: {"mean": old}}
    check = functools.partial(
        mup.coord_check,
        lambda width: jnp.ones(width),
        lambda w, _: w.sum(),
        [0.0],
        optax.sgd(0.1),
        activations=lambda w, _: {"mean": w.mean(), "new": w},
        cache=cache,
    )
    assert check(widths=(4, 8)).passed
    assert list(extended := check(widths=(4, 8, 16))) == ["mean"]
    assert extended.passed


def tied(divided):
    def loss(p, tokens):
        x = p["embedding"][tokens[:, :-1]]
        x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * p["scale"]
        logits = x @ p["embedding"].T
        return cross_entropy(logits * 8 / x.shape[-1] if divided else logits, tokens)

    def build(width):
        return {"embedding": jax.random.normal(KEY, (32, width)) / 4, "scale": jnp.ones(width)}

    return functools.partial(mup.coord_check, build, loss, TOKENS, widths=(32, 512))


@pytest.mark.filterwarnings("ignore:.*no head")
def test_tied_logits_inside_the_loss_are_seen():
    for given in (None, lambda p, tokens: {"table": p["embedding"][tokens]}):
        report = tied(divided=False)(ADAMW(), activations=given)
        assert list(report.offenders) == ["output logits"]
        assert "divide tied logits by the width" in report.verdict
    assert tied(divided=True)(ADAMW()).passed
    assert tied(divided=False)(ADAMW, infer=True).passed


@pytest.mark.filterwarnings("ignore:.*no head")
def test_what_did_not_move_is_not_passed():
    report = tied(divided=True)(ADAMW(layout={"embedding": {"frozen": True}}))
    assert report.status == "inconclusive"
    assert "The first is embedding: it did not move" in report.verdict


class StockAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(32, name="head")(x + nn.MultiHeadAttention(2)(nn.RMSNorm()(x)))


@pytest.mark.slow
def test_stock_attention_whose_heads_widen_fails_unless_the_layout_absorbs_it():
    def build(width):
        model = nn.Sequential([nn.Embed(32, width), StockAttention()])
        return model, mup.initialize(KEY, jax.jit(model.init)(KEY, TOKENS[0]))

    def loss(model, params, tokens):
        return cross_entropy(model.apply(params, tokens[:, :-1]), tokens)

    check = functools.partial(mup.coord_check, build, loss, TOKENS, widths=(32, 512))
    # At so low a rate the logits' change alone would not show the fault.
    report = check(mup.adamw(1e-3))
    assert report.status == "failed"
    assert "The first is attention logits" in report.verdict
    assert "query/" in report.verdict
    # Five steps do not outgrow the start, which is no fault of the model.
    absorbed = check(ADAMW, infer=True)
    assert absorbed.status == "inconclusive", absorbed
    assert "attention logits" not in absorbed.doubts
    assert absorbed.verdict.endswith("Take more steps at a higher rate.")


def test_any_framework_gives_its_layers():
    x = jax.random.normal(KEY, (2, 16, 3))

    def haiku(width):
        model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([width, 2])(x)))
        return model, model.init(KEY, x[0])

    def equinox(width):
        return eqx.nn.MLP(3, 2, width, 1, key=KEY)

    def either(model, x):
        return jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, jax.vmap(model)(x)).mean()

    check = functools.partial(
        mup.coord_check, batches=x, optimizer=optax.sgd(0.1), widths=(4, 16), seeds=1
    )
    report = check(haiku, lambda model, params, x: model.apply(params, x).var())
    assert list(report) == ["mlp/~/linear_0/w", "output logits"]
    report, model = check(equinox, either), equinox(16)
    for name, layer in {"layers/0/weight": model.layers[0], "output logits": model}.items():
        expected = np.sqrt(np.mean(jax.vmap(layer)(x[0]) ** 2))
        assert report[name].size[1, 0] == pytest.approx(expected, 1e-5)


def test_what_a_shard_map_hides_is_named():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    product = jax.shard_map(jnp.dot, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())

    def build(width):
        return [jnp.ones((3, width)), jnp.ones((width, 2))]

    def loss(params, x):
        return (product(x, params[0]) @ params[1]).sum()

    with pytest.warns(UserWarning, match="cannot see what '0' compute"):
        report = mup.coord_check(build, loss, [jnp.ones((2, 3))], optax.sgd(0.1), widths=(4, 8))
    assert report["output logits"].size[:, 0].tolist() == [12, 24]


def unedited(optimizer, steps, heads=None, **options):
    """`python -m benchmarks.unedited` does the same under every ready optimizer."""
    corpus = text.load(None, 32)
    batches = [corpus.batch(0, i, 8, 32) for i in range(steps)]

    def build(width, depth=1):
        model = Transformer(width, depth, heads or width // 16)
        return model, jax.jit(model.init)(KEY, batches[0][:, :-1])

    def loss(model, params, tokens):
        return cross_entropy(model.apply(params, tokens[:, :-1]), tokens)

    return mup.coord_check(build, loss, batches, optimizer, **options)


@pytest.mark.slow
def test_an_unedited_model_whose_heads_widen_is_in_mup():
    report = unedited(functools.partial(mup.adamw, 0.1), 25, 2, widths=(32, 512), infer=True)
    assert report.passed, report
    assert "over its factor" in str(report)
    for name in SHARED:
        assert abs(report[name].change_slope[-1]) <= 0.15, name


@pytest.mark.slow
def test_an_unedited_model_is_in_mup_by_depth():
    sso = functools.partial(mup.sso, 0.05)
    report = unedited(sso, 10, widths=(64,), depths=(2, 16), infer=True)
    assert report.passed, report
    assert list(report) == [f"{name}, by depth" for name in SHARED]
    assert all(abs(layer.change_slope[-1]) <= 0.15 for layer in report.values())
    assert report.plot().axes[0].get_xlabel() == "depth"


def test_unscaled_branches_fail_by_depth():
    report = unedited(optax.adam(3e-3), 5, widths=(32,), depths=(1, 8), seeds=2)
    assert "stream, by depth" in report.offenders
    assert "not scaled by 1 / layers" in report.verdict
