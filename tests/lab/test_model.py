"""Each way to compute the model gives what the plain one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from optax_mup._lab.config import Config
from optax_mup._lab.train import learner, placement, rules
from optax_mup._lab.train.model import Mixture, Signals, Transformer
from optax_mup._lab.train.paths import by_path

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
    assert all(line.endswith("bf16>") for line in products)


def test_accumulated_parts_give_the_whole_batchs_gradient():
    def first_moment(parts):
        config = Config(**TINY, layers=1, rule="optax_adamw", accumulation_steps=parts)
        run = learner.Learner(config, 32, placement.make_mesh(config))
        return run.step(TOKENS), run.opt_state[0].mu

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
    _, params = learner.blank_model(Config(**TINY, scan_layers=True, experts=3), 32)
    specs = jax.tree.structure(params).flatten_up_to(rules.muon_routing(params))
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
