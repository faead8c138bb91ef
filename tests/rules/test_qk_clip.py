import jax
import numpy as np
import optax
import pytest

import optax_mup as mup
from tests import references as ref

X = ref.gaussian(5, 8)


def largest(query, key):
    """By head, of weights as (in, heads, size)."""
    query, key = (np.einsum("td,dhk->htk", ref.f64(X), ref.f64(w)) for w in (query, key))
    return (query @ key.mT).max((1, 2))


def clipped(tx, params, logits):
    steps = optax.tree.scale(0.5, params)
    halves = optax.tree.sub(params, steps)
    updates, _ = jax.jit(tx.update)(steps, tx.init(halves), halves, max_logits=logits)
    return optax.apply_updates(halves, updates)


def test_each_head_of_each_scanned_layer_ends_at_the_cap_or_is_left_alone():
    sizes = np.float32([[0.01, 3, 9], [5, 0.01, 0.02]])[:, None, :, None]
    params = {"query": sizes * ref.gaussian(2, 8, 3, 4), "key": ref.gaussian(2, 8, 3, 4, seed=1)}
    before = np.stack(list(map(largest, params["query"], params["key"])))
    tx = mup.qk_clip(10.0, layout={"*": mup.Rule("hidden", in_axes=1, out_axes=(2, 3))})
    new = clipped(tx, params, {"query": np.float32(before)})
    after = np.stack(list(map(largest, new["query"], new["key"])))
    assert before.min() < 1 < 100 < before.max()
    np.testing.assert_allclose(after, np.minimum(before, 10), rtol=1e-4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_only_the_queries_of_a_fused_matrix_change(interleaved):
    def parts(x):
        if interleaved:
            return [x.reshape(len(x), 2, 3, 4)[:, :, i] for i in range(3)]
        return [x.reshape(len(x), 3, 2, 4)[:, i] for i in range(3)]

    params = {"qkv": 3 * ref.gaussian(8, 24)}
    layout = mup.infer_layout(
        lambda p, x: jax.nn.dot_product_attention(*parts(x @ p["qkv"])), params, X, scales=False
    )
    logits = {"qkv": np.float32(largest(*parts(params["qkv"])[:2]))}
    query, *rest = parts(
        clipped(mup.qk_clip(10.0, fused=True, layout=layout), params, logits)["qkv"]
    )
    np.testing.assert_allclose(largest(query, rest[0]), 10, rtol=1e-4)
    np.testing.assert_array_equal(rest, parts(params["qkv"])[1:])


def test_a_fused_bias_is_cut_as_its_matrix_is_and_other_cuts_are_refused():
    params = {"kernel": np.ones((8, 12), "f"), "bias": np.ones(12, "f")}
    logits = dict.fromkeys(params, np.float32([30, 400]))
    new = clipped(mup.qk_clip(fused=True, layout={"kernel": {"split_out": 3}}), params, logits)
    for found in (new["kernel"][0], new["bias"]):
        np.testing.assert_allclose(found, [1, 1, 0.25, 0.25] + [1] * 8)
    with pytest.raises(ValueError, match="does not cut"):
        clipped(mup.qk_clip(fused=True, layout={"kernel": {"split_out": 6}}), params, logits)


@pytest.mark.parametrize(
    ("fused", "logits", "message"),
    [
        (False, None, "needs each head's largest logit"),
        (False, {"kernal": np.ones(2)}, "Did you mean 'kernel'"),
        (False, {"kernel": np.ones(3)}, "do not divide"),
        (False, {"kernel": np.ones((2, 2))}, "one number for each head"),
        (False, {"kernel": 1.0}, "one number for each head"),
        (True, {"kernel": np.ones(2)}, "does not cut 'kernel'"),
    ],
)
def test_logits_that_do_not_fit_are_refused(fused, logits, message):
    with pytest.raises(ValueError, match=message):
        clipped(mup.qk_clip(fused=fused), {"kernel": X}, logits)
