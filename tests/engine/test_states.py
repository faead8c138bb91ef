"""The state of a user's rule on a mesh: whole while the rule runs, and spread out between steps."""

import functools
import math
import re

import chex
import jax
import optax
import pytest

import optax_mup as mup
from tests.engine import models
from tests.engine.counts import counts
from tests.engine.models import KINDS, LAYOUTS, RULES, assert_placed, shardings
from tests.helpers import preconditioned, update_once

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

SPLIT = RULES | {"query/kernel": {"split_out": [8, 4, 4]}}


def injected(layout):
    """The rule closes over a traced hyperparameter, which has to reach every device."""
    return optax.inject_hyperparams(
        lambda decay: mup.per_matrix(preconditioned(decay), layout=layout)
    )(0.125)


def two_steps(tx, params, grads):
    update, start = jax.jit(tx.update), jax.jit(tx.init)(params)
    return start, update(grads, update(grads, start, params)[1], params)


@pytest.mark.slow_except("pooled-auto")
@pytest.mark.parametrize("kind", [*KINDS, "explicit auto", "auto explicit"])
@pytest.mark.parametrize(
    ("layout", "layers", "scanned", "rules"),
    [("2d", 3, False, RULES), ("fsdp", 8, True, SPLIT), ("experts", 3, True, SPLIT)],
    ids=["pooled", "even stack", "experts"],
)
def test_results_and_placement(kind, layout, layers, scanned, rules):
    # No result of JAX keeps an Auto axis that comes before an Explicit one, as in "fsdp" here.
    layout = "2d" if (kind, layout) == ("auto explicit", "fsdp") else layout
    mesh = models.mesh_of(kind)
    tree, tx = models.shapes(mesh, layout, layers, scanned, others=True), injected(rules)
    given = models.drawn(tree, 0), models.drawn(tree, 1)
    start, found = two_steps(tx, *jax.device_put(given, (shardings(tree),) * 2))
    chex.assert_trees_all_close(
        *jax.device_get((found, two_steps(tx, *given)[1])), atol=1e-4, rtol=1e-4
    )
    assert_placed(shardings(found[0]["layers"]), shardings(tree["layers"]), tree["layers"])
    placed = mup.state_shardings(tx, tree).inner_state
    for state in (start.inner_state, found[1].inner_state):
        assert_placed(shardings(state), placed, state)
    for x in jax.tree.leaves(found[1]):
        assert x.size < 256 or 8 * math.prod(x.sharding.shard_shape(x.shape)) == x.size


@pytest.mark.slow_except("adam-explicit")
@pytest.mark.parametrize("kind", [*KINDS, "explicit auto"])
@pytest.mark.parametrize("rule", [optax.scale_by_adam(), optax.set_to_zero()], ids=["adam", "zero"])
def test_a_rule_that_ignores_its_inputs_stays_on_the_mesh(kind, rule):
    tree, tx = models.shapes(models.mesh_of(kind), "2d", 1), mup.per_matrix(rule, layout=RULES)
    params = jax.device_put(models.drawn(tree, 0), shardings(tree))
    for state in (tx.init(params), jax.jit(tx.init)(params)):
        assert_placed(shardings(state), mup.state_shardings(tx, tree), state)
    assert_placed(shardings(tx.update(params, state)[0]), shardings(tree), tree)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_with_a_random_key(kind):
    tree = models.shapes(models.mesh_of(kind), "2d", 3, scanned=True)
    tx = mup.per_matrix(optax.add_noise(1.0, 0.5, jax.random.key(0)), layout=RULES)
    plain = models.drawn(tree, 0)
    placed = jax.device_put(plain, shardings(tree))
    found, expected = (update_once(tx, x, x)[0] for x in (placed, plain))
    chex.assert_trees_all_close(*jax.device_get((found, expected)), atol=1e-5)


@functools.cache
def program(kind, layout, scanned, shape=(4, 2)):
    tree = models.shapes(models.mesh_of(kind, shape), layout, 16, scanned, width=32)
    return models.compiled_update(mup.per_matrix(preconditioned(), layout=RULES), tree)


def moved(compiled, collective):
    """The last two sides of each array that comes out of such a collective."""
    lines = re.findall(rf"= (.*) {collective}(?:-start)?\(", compiled.as_text())
    return [
        tuple(map(int, s.split(","))) for line in lines for s in re.findall(r"\[([\d,]+)\]", line)
    ]


@pytest.mark.slow_except("fsdp-auto-True")
@pytest.mark.parametrize(
    ("kind", "scanned"), [("auto", False), ("auto", True), ("explicit", False)]
)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "replicated"])
def test_no_work_is_repeated_and_no_large_state_is_gathered(kind, layout, scanned):
    compiled = program(kind, layout, scanned)
    alone = program("auto", "experts" if layout == "experts" else "2d", True, (1, 1))
    assert 8 * counts(compiled)["flops"] == counts(alone)["flops"]
    gathered = moved(compiled, "all-gather") + moved(compiled, "all-reduce")
    assert gathered
    # Only the state of the matrices that narrow has two sides of 64.
    assert not [shape for shape in gathered if shape[-2:] == (64, 64)]
    if layout in ("fsdp", "2d"):
        assert max(map(math.prod, gathered)) <= 16 * 64


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_state_of_a_stack_that_fills_the_devices_never_moves(kind):
    def collectives(rule):
        tree = models.shapes(models.mesh_of(kind), "2d", 8, scanned=True)
        return counts(models.compiled_update(mup.per_matrix(rule, layout=RULES), tree))[
            "collectives"
        ]

    assert 0 < collectives(optax.trace(0.5)) == collectives(optax.scale(0.5))
