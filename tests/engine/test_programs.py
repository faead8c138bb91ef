"""What the compiled programs do on each device. Nothing here is run."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh

import optax_mup as mup
from optax_mup._engine import run
from tests.engine import models
from tests.engine.counts import counts
from tests.engine.models import KINDS, LAYOUTS, RULES

# SVD, QR, eigh and Cholesky, as they lower for a GPU and for a TPU.
DECOMPOSITIONS = re.compile(r"@(cusolver_\w+|Eigh|Qr)\(|stablehlo\.cholesky")
# The collectives of SSO, and the eighths of the weights that they carry on one device, as counted
# in its programs.
TRAFFIC = {
    "replicated": (21, 13),
    "fsdp": (36, 7),
    "tensor": (30, 17),
    "2d": (42, 7),
    "experts": (42, 7.5),
}
eight_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def measured(mesh, layout, scanned, layers=48, tx=None):
    tree = models.shapes(mesh, layout, layers, scanned)
    compiled = models.compiled_update(tx or mup.sso(0.1, layout=RULES), tree)
    models.assert_placed(compiled.output_shardings[0], models.shardings(tree), tree)
    return counts(compiled)


@functools.cache
def total_flops(experts):
    alone = models.mesh_of("auto", (1, 1))
    return measured(alone, "experts" if experts else "replicated", scanned=True)["flops"]


@pytest.mark.slow_except("2d-auto-True")
@eight_devices
@pytest.mark.parametrize(("kind", "scanned"), [("auto", False), ("auto", True), ("explicit", True)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_work_is_repeated(kind, layout, scanned):
    found = measured(models.mesh_of(kind), layout, scanned)
    assert 0.9 <= 8 * found["flops"] / total_flops(layout == "experts") <= 1.15
    collectives, eighths = TRAFFIC[layout]
    tree = models.shapes(models.mesh_of(kind), layout, 48, scanned)
    assert 0 < found["collectives"] <= collectives
    assert 8 * found["sent"] <= eighths * size(tree)


@pytest.mark.slow
@eight_devices
@pytest.mark.parametrize("kind", KINDS)
def test_collectives_grow_with_neither_leaves_nor_iterations(kind):
    def collectives(layers, ns_steps):
        tx = mup.muon(0.1, ns_steps=ns_steps, layout=RULES)
        return measured(models.mesh_of(kind), "2d", False, layers, tx)["collectives"]

    assert 0 < collectives(48, 10) == collectives(16, 5)


@pytest.mark.slow_except("auto")
@eight_devices
@pytest.mark.parametrize("kind", KINDS)
def test_the_experts_of_a_few_layers_are_not_gathered(kind):
    """Each device sends its own part out, and gets as much back."""
    tree = models.shapes(models.mesh_of(kind), "experts", 2)
    for layer in tree["layers"]:
        del layer["query"]
    sent = counts(models.compiled_update(mup.scale_by_msign(layout=RULES), tree))["sent"]
    assert 0 < 8 * sent <= 2 * size(tree)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_rule_lowers_for_accelerators(kind):
    if kind == "explicit" and jax.__version_info__ < (0, 8):
        pytest.skip("this JAX lowers nothing on an abstract mesh with Explicit axes")
    mesh = AbstractMesh((32, 8), models.BOTH, (KINDS[kind or "auto"],) * 2)
    tree = models.shapes(mesh, "2d", 24, scanned=True, width=2048, others=True)
    if kind is None:
        tree = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), tree)
    tx = optax.chain(models.every_rule(), mup.hyperball(0.1, layout=RULES))
    traced = jax.jit(lambda p, g: tx.update(g, tx.init(p), p)).trace(tree, tree)
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert f"num_partitions = {256 if kind else 1} " in text
        assert "dot_general" in text
        assert not DECOMPOSITIONS.search(text)


@pytest.mark.slow_except("{'method': 'svd'}-cuda")
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("how", [{"method": "svd"}, {"method": "top_k", "k": 2}], ids=str)
def test_a_decomposition_would_be_seen(platform, how):
    tx, weight = mup.spectral_post_clip(**how), jax.ShapeDtypeStruct((8, 6), np.float32)
    traced = jax.jit(tx.update).trace(weight, jax.eval_shape(tx.init, weight), weight)
    assert DECOMPOSITIONS.search(traced.lower(lowering_platforms=(platform,)).as_text())


@pytest.mark.slow
def test_temporary_memory_does_not_follow_the_depth(monkeypatch):
    monkeypatch.setattr(run, "GROUP_BYTES", 2**20)
    tx, alone = mup.muon(0.1, layout=RULES), models.mesh_of("auto", (1, 1))
    tree = models.shapes(alone, "replicated", 120, width=128)
    temporary = models.compiled_update(tx, tree).memory_analysis().temp_size_in_bytes
    assert temporary < 8 * run.GROUP_BYTES < sum(x.size for x in jax.tree.leaves(tree))


@pytest.mark.slow_except("muon-0.1")
@pytest.mark.parametrize(("make", "first"), [(mup.recipe, 100), (mup.muon, 0.1), (mup.sso, 0.1)])
def test_no_update_makes_zeros_in_the_shape_of_a_scanned_leaf(make, first, monkeypatch):
    """On a GPU, XLA would merge them with the backward pass's, and keep them in memory."""
    monkeypatch.setattr(run, "GROUP_BYTES", 2**10)
    tree = models.shapes(models.mesh_of("auto", (1, 1)), "replicated", 7, scanned=True, width=128)
    text = models.compiled_update(make(first, layout=RULES), tree).as_text()
    zeros = set(re.findall(r"(%\S+) = f32\[\] constant\(0\)", text))
    spread = re.findall(r"f32\[(?:1,)?7,(?:128|256),(?:128|256)\]\S* broadcast\((%[^)]+)\)", text)
    assert zeros
    assert spread
    assert not zeros.intersection(spread)


def test_a_bfloat16_momentum_halves_the_state():
    tree = models.shapes(models.mesh_of("auto", (1, 1)), "replicated", 2, width=768)
    for mu_dtype, share in ((None, 1), (jax.numpy.bfloat16, 0.5)):
        state = jax.eval_shape(mup.sso(0.1, mu_dtype=mu_dtype, layout=RULES).init, tree)
        assert share < size(state) / size(tree) <= 1.02 * share


@pytest.mark.slow
@eight_devices
@pytest.mark.parametrize("kind", KINDS)
def test_groups_repeat_no_work(kind, monkeypatch):
    whole = total_flops(False)
    monkeypatch.setattr(run, "GROUP_BYTES", 2**13)
    assert 8 * measured(models.mesh_of(kind), "2d", scanned=False)["flops"] <= 1.15 * whole


@pytest.mark.slow_except("False-explicit")
@eight_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scanned", [False, True])
def test_wide_and_tall_matrices_share_the_devices(kind, scanned):
    """Four of each fill eight devices once. Apart, every device would work on one of each."""

    def flops(mesh):
        tree = models.shapes(mesh, "2d", 4, scanned)
        for layer in [tree["layers"]] if scanned else tree["layers"]:
            del layer["query"]
        return counts(models.compiled_update(mup.muon(0.1, layout=RULES), tree))["flops"]

    assert 8 * flops(models.mesh_of(kind)) == flops(models.mesh_of("auto", (1, 1)))
