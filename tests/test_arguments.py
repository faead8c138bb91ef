import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup

W = np.ones((4, 6), np.float32)
CUBE = {"w": np.ones((2, 4, 6), np.float32)}

REFUSED = [
    ("`ns_steps` must be at least 1", lambda: mup.msign(W, ns_steps=0)),
    ("`ns_steps` must be at least 1", lambda: mup.sso(0.1, ns_steps=-1)),
    ("`ns_steps` must be a whole", lambda: mup.scale_by_msign(ns_steps=2.5)),
    ("`ns_dtype` must be one of 'bfloat16'", lambda: mup.sso(0.1, ns_dtype=np.int8)),
    ("`ns_dtype` must be one of", lambda: mup.msign(W, ns_dtype="bf16")),
    ("static_args", lambda: optax.inject_hyperparams(mup.muon)(0.1, ns_dtype=jnp.float16).init(W)),
    ("`x` needs at least two axes", lambda: mup.msign(W[0])),
    ("`x` must be real", lambda: mup.msign(W.astype(np.complex64))),
    ("`tau` must be at least 0", lambda: mup.mclip(W, -1.0)),
    ("`method` must be one of 'matmul'", lambda: mup.mclip(W, 1.0, method="qr")),
    ("`method` must be one of", lambda: mup.spectral_pre_decay(0.1, 0.1, method="top1")),
    ("`k` has no effect", lambda: mup.spectral_post_clip(k=3)),
    ("`estimator` must be one of", lambda: mup.spectral_post_clip(estimator="lanczos")),
    ("`solver` must be one of", lambda: mup.spectral_sphere_retract(0.1, solver="newton")),
    ("`radius` must be positive", lambda: mup.spectral_post_clip(-2.0)),
    ("`radius` must be positive", lambda: mup.initialize(None, W, radius=0.0)),
    ('`radius` must be a positive number or "initial"', lambda: mup.sso(0.1, radius="init")),
    ("`radius` needs a `constraint`", lambda: mup.muon(0.1, radius=2.0)),
    ("`momentum` must be at least 0 and below 1", lambda: mup.muon(0.1, momentum=1.5)),
    ("`learning_rate` must be finite and at least 0", lambda: mup.sso(-0.1)),
    ("`learning_rate` must be a single number", lambda: mup.adamw("0.1")),
    ("would erase the weights", lambda: mup.spectral_pre_decay(2.0, 0.5)),
    ("would erase the weights", lambda: mup.muon(3.0, constraint="pre_decay")),
    ("'w' names axis 5", lambda: mup.describe(CUBE, layout={"w": mup.Rule(in_axes=5)})),
    ("'w' has dtype int32", lambda: mup.sso(0.1).init({"w": W.astype(np.int32)})),
    ("'w' has dtype complex64", lambda: mup.muon(0.1).init({"w": W.astype(np.complex64)})),
    ("needs the weights", lambda: (tx := mup.sso(0.1)).update(W, tx.init(W))),
    ("cannot be a bare function", lambda: mup.sso(0.1, layout=lambda params: {})),
    ("`layout` must be a `mup.Layout`", lambda: mup.sso(0.1, layout={"w": "head"})),
    ("`steps` must be a whole", lambda: mup.recipe(0.02)),
    ("`steps` must be at least 1", lambda: mup.recipe(0)),
    ("`learning_rate` must be finite", lambda: mup.recipe(10, learning_rate=-1)),
    ("`max_grad_norm` must be positive", lambda: mup.recipe(10, max_grad_norm=0)),
    ("`steps` must be a pair", lambda: mup.transfer(0.1, steps=100)),
    ("`batch_size` must be at least 1", lambda: mup.transfer(0.1, steps=(1, 2), batch_size=(0, 8))),
    ("`growth` must be at least 1", lambda: mup.fine_tune(0.01, growth=0.25)),
    ("`variant` must be one of", lambda: mup.hyperball(0.1, variant="paper")),
    ("Leave out `others`", lambda: mup.hyperball(0.1, variant="published", others="steepest")),
    ("`momentum` must be at least 0 and", lambda: mup.sso(0.1, momentum=lambda _: 1.0)),
    ("`radius` must be positive", lambda: mup.sso(0.1, radius=optax.linear_schedule(0, 2, 9))),
    ("`decay_multiplier` must be finite", lambda: mup.Rule(decay_multiplier=-1)),
    ("`layer_multiplier` must be positive", lambda: mup.Rule(layer_multiplier=[1, 0])),
    ("has no stack axis", lambda: mup.resolve({"w": W}, layout={"w": {"layer_multiplier": [1]}})),
    ("`role` must be one of", lambda: mup.Rule("output")),
]


@pytest.mark.parametrize(("message", "call"), REFUSED, ids=[message for message, _ in REFUSED])
def test_a_bad_argument_is_named(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
