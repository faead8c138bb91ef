"""A constraint warns at `init` if its first step would move a value far."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mup as mup
from tests.spec.test_doubts import said

EYE = np.eye(8, dtype=np.float32)
CLIPS = {"clip": mup.spectral_post_clip, "rms clip": lambda: mup.spectral_post_clip(method="rms")}
FIXES = {"sso": lambda: mup.sso(0.1), "rms": lambda: mup.renormalize(norm="rms")}


def far(tx, params):
    return [text for text in said(tx.init, params) if text.startswith("The first step")]


@pytest.mark.parametrize("name", CLIPS | FIXES)
def test_values_over_the_bound_are_named_with_their_ratios(name):
    params = {"w": 2 * EYE, "t": np.float32(2.66), "dt_proj": {"bias": np.full(8, -4.6, "f")}}
    (warning,) = far((CLIPS | FIXES)[name](), params)
    assert "of: 'dt_proj/bias' 2.3x, 't' 1.33x." in warning
    assert all(word in warning for word in ("mup.initialize", "'initial'", "constrained=False"))


@pytest.mark.parametrize("name", CLIPS | FIXES)
def test_only_a_rule_that_fixes_the_norm_minds_a_small_matrix(name):
    params = {"w1": 0 * EYE, "w2": EYE / 5, "w3": 2 * EYE, "bias": np.zeros(8, "f")}
    found = far((CLIPS | FIXES)[name](), params)
    assert len(found) == (name in FIXES)
    assert all("of: 'w1' 0x, 'w2' 0.1x." in text and "post clip" in text for text in found)


def test_one_slice_of_a_stack_is_enough():
    params = {"layers": {"w": np.stack([2 * EYE, 6 * EYE])}}
    assert "'layers/w' 3x" in far(mup.sso(0.1), params)[0]
    assert mup.norm_report(params).worst == pytest.approx(3, rel=1e-3)


def test_each_remedy_ends_the_warning():
    params = {"w": 9 * EYE, "scale": np.ones(8, "f")}
    assert not far(mup.sso(0.1, radius="initial"), params)
    assert not far(mup.sso(0.1, layout={"w": mup.Rule(constrained=False)}), params)
    params = mup.initialize(jax.random.key(0), params)
    for make in (CLIPS | FIXES).values():
        assert not far(make(), params)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_decay_takes_no_sudden_step(decay):
    assert not said(mup.spectral_pre_decay(0.1, decay).init, {"w": 9 * EYE})


def test_it_is_skipped_where_the_values_are_traced():
    tx, params = mup.spectral_post_clip(), {"w": jnp.asarray(9 * EYE)}
    assert not said(jax.eval_shape, tx.init, params)
    assert not said(jax.eval_shape, lambda: tx.init(params))
    assert "callback" not in str(jax.make_jaxpr(tx.init)(params))
