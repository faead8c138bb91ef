"""Each way to compute the model gives what the plain one does."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from optax_mup._lab.config import Config
from optax_mup._lab.train import attention, cross_entropy, learner, optimizer, placement
from optax_mup._lab.train.mesh import make_mesh
from optax_mup._lab.train.model import Attention, Mixture, Signals, Transformer
from optax_mup._lab.train.paths import by_path
from tests.lab.helpers import CHEAP, main

TINY = {"width": 16, "head_size": 8, "context": 8, "batch_size": 4}
TOKENS = np.random.default_rng(0).integers(32, size=(4, 9), dtype=np.int32)


def built(**changes):
    # Without `jit`, the draw of each shape is compiled once for all the models here.
    return Transformer(Config(**TINY | changes), 32, nnx.Rngs(0))


@jax.jit
def loss_and_grads(model):
    return jax.value_and_grad(lambda m: learner.loss_and_signals(m, TOKENS)[0])(model)


def test_scanned_layers_give_the_same_loss_and_gradients():
    (loss, grads), (same, stacked) = (
        loss_and_grads(built(scan_layers=scan, experts=3)) for scan in (False, True)
    )
    assert float(same) == pytest.approx(float(loss), rel=1e-6)
    grads, stacked = by_path(nnx.state(grads)), by_path(nnx.state(stacked))
    for name in ("attention/query/kernel", "mlp/experts/up/kernel", "mlp/router/kernel"):
        each = [grads[f"blocks/{i}/{name}"] for i in range(2)]
        np.testing.assert_allclose(stacked[f"blocks/{name}"], each, atol=1e-6)


def test_bfloat16_products_leave_the_weights_and_gradients_in_float32():
    model = built(layers=1, compute_dtype="bfloat16")
    (exact, _), (loss, grads) = loss_and_grads(built(layers=1)), loss_and_grads(model)
    assert 0 < abs(loss - exact) < 0.02
    assert {x.dtype for x in jax.tree.leaves((model, grads, loss))} == {np.dtype("float32")}
    products = [
        line for line in loss_and_grads.lower(model).as_text().splitlines() if "dot_general" in line
    ]
    # Attention's logits alone come out in float32.
    wide = [line for line in products if not line.endswith("bf16>")]
    assert len(products) > 5 * len(wide)
    assert all("lhs_precision_type = bf16, rhs_precision_type = bf16" in line for line in wide)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("scan", [False, True])
def test_remat_gives_the_same_gradients_and_keeps_only_each_blocks_input(scan):
    plain, again = built(scan_layers=scan), built(scan_layers=scan, remat=True)
    for a, b in zip(*map(jax.tree.leaves, map(loss_and_grads, (plain, again))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)

    def kept(model):
        tokens = np.zeros((64, 8), np.int32)
        back = jax.eval_shape(lambda m: jax.vjp(lambda m: m.features(tokens)[0], m)[1], model)
        return sum(x.size for x in jax.tree.leaves(back)) / (tokens.size * 16)

    assert kept(again) < 7 < 30 < kept(plain)


@pytest.mark.parametrize("how", ["xla", "xla_float32"])
def test_attention_follows_its_equations(how):
    layer = Attention(Config(**TINY), nnx.Rngs(0), how)
    x = np.random.default_rng(1).normal(size=(5, 16))
    w = {path: np.asarray(kernel, float) for path, kernel in by_path(nnx.state(layer)).items()}
    q, k, v = (np.einsum("td,dhk->htk", x, w[f"{n}/kernel"]) for n in ("query", "key", "value"))
    turns = np.exp(1j * np.outer(np.arange(5), 1e4 ** -(np.arange(4) / 4)))
    q, k = ((a[..., :4] + 1j * a[..., 4:]) * turns for a in (q, k))
    weights = np.tril(np.exp((q @ k.conj().mT).real * 32**0.5 / 8))
    expected = np.einsum("htk,hkd->td", weights / weights.sum(-1)[..., None] @ v, w["out/kernel"])
    np.testing.assert_allclose(jax.jit(lambda m: m(x[None]))(layer)[0], expected, atol=1e-5)


def claiming(capability):
    return mock.patch.object(jax.Device, "compute_capability", capability, create=True)


@pytest.mark.parametrize(
    ("capability", "changes", "expected"),
    [
        ("9.0", {}, "cudnn"),
        ("10.0", {}, "cudnn"),
        ("9.0", {"fused_attention": False}, "xla"),
        ("9.0", {"compute_dtype": "float32"}, "xla"),
        ("8.0", {"head_size": 4}, "xla"),
        ("8.0", {"head_size": 256, "width": 256}, "xla"),
        ("7.5", {}, "xla_float32"),
        ("gfx942", {}, "xla"),
    ],
)
def test_cudnn_is_chosen_only_where_it_runs(capability, changes, expected):
    config = Config(**{"compute_dtype": "bfloat16"} | changes)
    with claiming(capability):
        assert attention.implementation(config, make_mesh(config)) == expected
        assert attention.implementation(config, None) == expected.replace("cudnn", "xla")


@pytest.mark.slow
@pytest.mark.usefixtures("workspace", "no_run_plots")
def test_no_command_asks_a_t4_for_attention_in_bfloat16(monkeypatch):
    """XLA cannot compile that for one. `make t4` compiles these commands' programs in full."""
    real, asked = jax.nn.dot_product_attention, set()

    def spy(query, *rest, **named):
        asked.add((query.dtype.name, named.get("implementation")))
        return real(query, *rest, **named)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    train = f"{CHEAP} --compute-dtype bfloat16"
    # Each has a length of its own, so that it is traced and not found in a cache.
    for flags in (
        f"{train} --context 2 --dry-run",
        f"{train} --context 3 --out a",
        "sample a --length 1",
        f"{train.replace('train', 'sweep')} --context 4 --steps 1",
        "compare a/config.toml --context 5 --steps 1 --seeds 0",
        "coord-check a/config.toml --context 6 --steps 1 --widths 8 16 --out b",
    ):
        asked.clear()
        with claiming("7.5"):
            # So small a model need not pass the check.
            assert main(flags) == 0 or Path("b/results.json").exists()
        assert asked == {("float32", None)}, flags


@pytest.mark.parametrize("sizes", [{}, {"mesh_data": 2, "mesh_fsdp": 2, "mesh_tensor": 2}])
def test_the_loss_in_chunks_and_its_gradients_against_float64(sizes, monkeypatch):
    if sizes and jax.device_count() < 8:
        pytest.skip("needs eight devices")
    # Chunks of 4 tokens, which do not divide any device's share.
    monkeypatch.setattr(cross_entropy, "MAX_LOGITS", 5 * 50)
    rng, mesh = np.random.default_rng(0), make_mesh(Config(**TINY | sizes))
    x, w, y = rng.normal(size=(4, 9, 16)), 8 * rng.normal(size=(16, 50)), TOKENS
    logits = x @ w
    chances = np.exp(logits - logits.max(-1, keepdims=True))
    chances /= chances.sum(-1, keepdims=True)
    expected = -np.log(np.take_along_axis(chances, y[..., None], -1)).mean()
    slopes = 3 * (chances - np.eye(50)[y]) / y.size
    placed = jax.device_put(x, placement.batch_sharding(mesh, 2)), w, y
    both = jax.value_and_grad(lambda *given: 3 * cross_entropy.in_chunks(*given), (0, 1))
    loss, (of_x, of_w) = jax.jit(both)(*placed)
    assert float(loss) == pytest.approx(3 * expected, rel=1e-6)
    assert float(jax.jit(cross_entropy.in_chunks)(*placed)) == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(of_x, slopes @ w.T, atol=2e-5)
    np.testing.assert_allclose(of_w, np.einsum("btd,btv->dv", x, slopes), atol=2e-5)


def test_a_large_vocabulary_takes_the_chunks_and_gets_the_same_loss(monkeypatch):
    loss, grads = loss_and_grads(model := built(layers=1))
    monkeypatch.setattr(cross_entropy, "MAX_LOGITS", 8 * 32)
    chunked = jax.jit(lambda m: loss_and_grads.__wrapped__(m))
    assert "4x8x32x" in loss_and_grads.lower(model).as_text()
    assert "4x8x32x" not in chunked.lower(model).as_text()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), chunked(model), (loss, grads)
    )


def test_accumulated_parts_give_the_whole_batchs_gradient():
    def first_moment(parts):
        config = Config(**TINY, layers=1, rule="optax_adamw", accumulation_steps=parts)
        run = learner.Learner(config, 32, make_mesh(config))
        run.initialize()
        return run.step(TOKENS.reshape(parts, -1, 9)), run.opt_state[0].mu

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7),
        first_moment(1),
        first_moment(2),
    )


def test_a_token_gets_its_two_best_experts():
    layer = Mixture(Config(**TINY, experts=4), nnx.Rngs(0))
    x = np.random.default_rng(1).normal(size=(5, 16))
    mixed, load = jax.jit(lambda m: m(jnp.asarray(x)[None]))(layer)
    weights = {path: np.asarray(w, float) for path, w in by_path(nnx.state(layer)).items()}
    counts = np.zeros(4)
    for token, result in zip(x, mixed[0], strict=True):
        scores = token @ weights["router/kernel"]
        best = np.argsort(scores)[2:]
        counts[best] += 1
        hidden = token @ weights["experts/up/kernel"][best]
        hidden *= (1 + np.tanh(np.sqrt(2 / np.pi) * (hidden + 0.044715 * hidden**3))) / 2
        outputs = np.einsum("ei,eio->eo", hidden, weights["experts/down/kernel"][best])
        expected = np.average(outputs, axis=0, weights=np.exp(scores[best]))
        np.testing.assert_allclose(result, expected, atol=1e-5)
    np.testing.assert_allclose(load, counts / 10, atol=1e-6)


def test_the_summary_of_activations():
    one_layer = Signals(
        np.array([[[1, 49]]]), np.array([[[6, 14]]]), np.array([[[0.5, 0.25, 0.25]]])
    )
    assert learner.summarize(one_layer) == pytest.approx(
        {"activation_rms": 5, "largest_activation": 14, "outlier_ratio": 6, "expert_overload": 0.5}
    )


def test_the_baseline_gives_muon_to_every_hidden_matrix_and_no_other():
    config = Config(**TINY, scan_layers=True, experts=3)
    (_, params), layout = learner.blank_model(config, 32), optimizer.read_layout(config, 32)
    specs = jax.tree.structure(params).flatten_up_to(optimizer.muon_routing(layout, params))
    fans = {
        path.removeprefix("blocks/").removesuffix("/kernel"): tuple(
            np.prod(np.take(x.shape, axes)) for axes in spec
        )
        for (path, x), spec in zip(by_path(params).items(), specs, strict=True)
        if spec
    }
    square = [f"attention/{name}" for name in ("query", "key", "value", "out")]
    square += ["mlp/experts/up", "mlp/experts/down"]
    assert fans == dict.fromkeys(square, (16, 16)) | {"mlp/router": (16, 3)}
