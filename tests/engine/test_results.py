"""On a mesh, results are those of one device, and are sharded like the parameters."""

import functools

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_mup as mup
from optax_mup._engine import run
from tests.engine import models
from tests.engine.models import KINDS, LAYOUTS, RULES, assert_placed, shardings
from tests.helpers import stepper

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

MAKERS = {
    "parts": models.every_rule,
    "sso": lambda: mup.sso(0.1, layout=RULES),
    "rms and adam": lambda: optax.chain(
        mup.hyperball(0.1, layout=RULES), mup.adamw(0.1, weight_decay=0.1, layout=RULES)
    ),
}


def first_update(name, params, grads):
    tx = MAKERS[name]()
    return jax.jit(tx.update)(grads, jax.jit(tx.init)(params), params)[0]


@functools.cache
def on_one_device(name, experts, layers, scanned):
    tree = models.shapes(
        models.mesh_of("auto"), "experts" if experts else "2d", layers, scanned, others=True
    )
    given = models.drawn(tree, 0), models.drawn(tree, 1)
    return given, first_update(name, *given)


def check(name, kind, layout, layers, scanned):
    tree = models.shapes(models.mesh_of(kind), layout, layers, scanned, others=True)
    given, expected = on_one_device(name, layout == "experts", layers, scanned)
    found = first_update(name, *jax.device_put(given, (shardings(tree),) * 2))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=1e-4)
    assert_placed(shardings(found), shardings(tree), tree)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rule_with_fewer_matrices_than_devices(kind, layout):
    check("parts", kind, layout, 2, scanned=False)


@pytest.mark.slow_except("sso-explicit")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["sso", "rms and adam"])
def test_optimizers_on_an_uneven_stack(kind, name):
    check(name, kind, "2d", 11, scanned=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_helpers_outside_jit(kind):
    mesh, key = models.mesh_of(kind), jax.random.key(0)
    tree = models.shapes(mesh, "2d", 1, others=True)
    plain = models.drawn(tree, 0)
    expected = mup.initialize(key, plain, layout=RULES)
    with jax.set_mesh(mesh):
        params = mup.initialize(key, jax.device_put(plain, shardings(tree)), layout=RULES)
        halved = mup.reparametrize(params, 1.0, layout=RULES)
        assert mup.norm_report(halved, radius=1.0, layout=RULES).worst == pytest.approx(1, abs=1e-4)
    chex.assert_trees_all_close(*jax.device_get((params, expected)), atol=1e-5)
    for found in (params, halved):
        assert_placed(shardings(found), shardings(tree), tree)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_initialize_from_shapes_and_inside_jit(kind):
    tree, key = models.shapes(models.mesh_of(kind), "fsdp", 1), jax.random.key(0)
    params = mup.initialize(key, tree, layout=RULES)
    again = jax.jit(lambda p: mup.initialize(key, p, layout=RULES))(params)
    chex.assert_trees_all_close(*jax.device_get((again, params)), atol=1e-5)
    assert_placed(shardings(params), shardings(tree), tree)
    with jax.set_mesh(models.mesh_of(kind)):
        again = jax.jit(lambda p: mup.initialize(key, p, layout=RULES))(params)
    chex.assert_trees_all_close(*jax.device_get((again, params)), atol=1e-5)


def test_shapes_that_say_too_little_are_refused():
    tree = models.shapes(jax.sharding.AbstractMesh((4, 2), models.BOTH), "2d", 1, others=True)
    with pytest.raises(ValueError, match="'head/bias', but was given only its shape"):
        mup.initialize(jax.random.key(0), tree, layout=RULES)
    with pytest.raises(ValueError, match="names no devices"):
        mup.state_shardings(mup.sso(0.1, layout=RULES), tree)


def test_state_shardings_see_through_wrappers():
    tree = models.shapes(models.mesh_of("auto"), "2d", 1, others=True)
    labels = {name: "adam" if name == "embed" else "sso" for name in tree}
    both = {"adam": optax.adam(0.1), "sso": mup.sso(0.1, layout=mup.Layout(RULES, model=tree))}
    tx = optax.MultiSteps(optax.partition(both, labels), 2)
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    placed = mup.state_shardings(tx, bare, shardings(tree))
    assert placed == mup.state_shardings(tx, tree)
    split = [not where.is_fully_replicated for where in jax.tree.leaves(placed)]
    # A sum of gradients and a momentum for all 7 leaves, and a second moment for the 4 under Adam.
    assert sum(split) == 7 + 7 + 4
    with pytest.raises(ValueError, match=r"'embed/embedding'.*`NamedSharding"):
        mup.state_shardings(tx, bare)


@pytest.mark.slow
def test_a_checkpoint_restores_on_another_mesh(tmp_path):
    tx = MAKERS["sso"]()
    before = models.shapes(models.mesh_of("auto"), "2d", 2, others=True)
    after = models.shapes(models.mesh_of("explicit", (2, 4)), "fsdp", 2, others=True)
    params, grads = (models.drawn(before, seed) for seed in (0, 1))
    step, params = stepper(tx), jax.device_put(params, shardings(before))
    state = jax.jit(tx.init, out_shardings=mup.state_shardings(tx, params))(params)
    saved = step(params, state, jax.device_put(grads, shardings(before)))
    target = jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        saved,
        (shardings(after), mup.state_shardings(tx, after)),
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", target)
    jax.tree.map(np.testing.assert_array_equal, restored, saved)
    expected, _ = step(*saved, jax.device_put(grads, shardings(before)))
    found = step(*restored, jax.device_put(grads, shardings(after)))
    chex.assert_trees_all_close(*jax.device_get((found[0], expected)), atol=1e-4)
    assert_placed(shardings(found), shardings(target), target)


@pytest.mark.slow
def test_groups_change_no_result(monkeypatch):
    given, expected = on_one_device("sso", False, 2, False)
    monkeypatch.setattr(run, "GROUP_BYTES", 2**11)
    chex.assert_trees_all_close(first_update("sso", *given), expected, atol=1e-4)
