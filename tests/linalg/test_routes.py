"""What one trace becomes on each platform. Nothing here is run."""

import functools
import re

import jax
import numpy as np
import pytest

import optax_mup as mup
from benchmarks import flops
from optax_mup._rules import arrival

LAYOUT = {"*": mup.Rule("hidden", in_axes=-2, out_axes=-1)}
SHAPES = dict.fromkeys("qkvo", (2048, 2048)) | {"up": (2048, 8192), "down": (8192, 2048)}


@functools.cache
def traced(make, layers=4, **given):
    params = {name: jax.ShapeDtypeStruct((layers, *s), np.float32) for name, s in SHAPES.items()}
    tx = make(0.02, layout=LAYOUT, **given)
    return jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)


def large_products(program, platform):
    """The operands' types, of the products of two whole matrices."""
    text = program.lower(lowering_platforms=(platform,)).as_text()
    whole = r"tensor<(?:\d+x)*\d{4}x\d{4}x(\w+)>"
    return set(re.findall(rf"dot_general.*: \({whole}, {whole}\)", text))


@pytest.mark.parametrize(("platform", "kind"), [("tpu", "bf16"), ("cuda", "f16"), ("cpu", "f32")])
def test_the_storage_type_is_chosen_at_lowering(platform, kind):
    assert large_products(traced(mup.sso), platform) == {(kind, kind)}


def test_only_the_check_of_arriving_weights_ends_a_loop_of_sso_on_the_data(monkeypatch):
    """Such a loop makes a GPU wait for the host. Those of a fixed length are scans."""
    monkeypatch.setattr(arrival, "only_if", lambda name, needed, work, carry: carry)
    assert "while[" not in str(traced.__wrapped__(mup.sso).jaxpr)


@pytest.mark.parametrize(("ns_dtype", "kind"), [("bfloat16", "bf16"), ("float32", "f32")])
def test_ns_dtype_overrides_the_platform(ns_dtype, kind):
    assert large_products(traced(mup.muon, ns_dtype=ns_dtype), "cuda") == {(kind, kind)}


def test_a_tpu_has_few_products_at_the_highest_precision():
    found = flops.products(traced(mup.sso).jaxpr, "tpu")
    assert 0 < sum(times for times, product in found if flops.is_highest(product)) < 150


def test_a_prime_number_of_layers_takes_no_more_products():
    def count(layers):
        return sum(times for times, _ in flops.products(traced(mup.muon, layers).jaxpr, "cuda"))

    assert 0 < count(31) <= count(32)
