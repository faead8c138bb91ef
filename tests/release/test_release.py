"""Programs and checkpoints of the release keep working. `tests/spec` pins its readings."""

import json
import pickle
import re

import chex
import jax
import numpy as np
import pytest

import optax_mup as mup
from optax_mup._lab.config import Config
from tests import references as ref
from tests.helpers import stepper
from tests.release import cases

API, LATER_API = (
    json.loads((folder / "api.json").read_bytes()) for folder in (cases.FORMAT_1, cases.BEF351C)
)


def stored(prefix, folder=cases.FORMAT_1):
    with np.load(folder / "states.npz") as arrays:
        return {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}


@pytest.mark.parametrize(
    ("name", "released"), [*API["signatures"].items(), *LATER_API["signatures"].items()]
)
def test_a_signature_only_gains_optional_keywords(name, released):
    now = cases.signature(name)
    # An optimizer's default radius is None, so that it can tell it from the same number if given.
    if any(given.endswith("radius=None") for given in now):
        released = [re.sub(r"radius=[24]\.0", "radius=None", given) for given in released]
    assert [given for given in now if given in released] == released
    for added in set(now) - set(released):
        assert added.startswith("KEYWORD_ONLY")
        assert "_empty" not in added


@pytest.mark.parametrize("released", [API["config"], LATER_API["config"]])
def test_with_the_rule_named_the_trainers_keys_keep_their_defaults(released):
    # A stored run keeps its sampling, which `tests/lab` checks.
    config = Config(rule="sso", sampling="random")
    assert {key: getattr(config, key) for key in released} == released


@pytest.mark.parametrize("name", API["trainer"])
def test_the_trainers_models_read_the_same(name):
    assert cases.trainer_specs(name) == API["trainer"][name]


def test_initialize_draws_the_same():
    chex.assert_trees_all_close(cases.named(cases.drawn()), stored("drawn"), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name", [n for n in cases.OPTIMIZERS | cases.ADDED if n not in cases.CHANGED]
)
def test_a_saved_state_restores_and_gives_the_same_next_step(name):
    folder = cases.BEF351C if name in cases.ADDED else cases.FORMAT_1
    tx = (cases.OPTIMIZERS | cases.ADDED)[name]()
    saved, expected = stored(f"{name} saved", folder), stored(f"{name} next", folder)
    target = jax.eval_shape(lambda p: (p, tx.init(p)), cases.gradients(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(cases.named(target), saved)
    restored = jax.tree.unflatten(jax.tree.structure(target), map(saved.get, cases.named(target)))
    found = cases.named(stepper(tx)(*restored, cases.gradients(cases.STEPS)))
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    # msign is within 1% of the exact sign, so two are within 2% of each other. On 12 × 8 matrices
    # the release's subspace solver is itself up to 3.5% from the float64 solution.
    accuracy = 0.035 if name.startswith("sso") else 0.02
    for path, x in found.items():
        if path.startswith("[0]"):
            assert ref.distance(x - saved[path], expected[path] - saved[path]) < accuracy, path
        elif ".u[" in path or ".v[" in path:
            np.testing.assert_allclose(np.abs(x), np.abs(expected[path]), atol=0.02, err_msg=path)
        elif ".multiplier" in path or ".residual" in path:
            np.testing.assert_allclose(x, expected[path], atol=0.01, err_msg=path)
        else:
            np.testing.assert_allclose(x, expected[path], rtol=1e-3, atol=1e-6, err_msg=path)


def test_pickled_states_load():
    """A pickle names its classes by their modules at the time."""
    states = pickle.loads((cases.FORMAT_1 / "states.pickle").read_bytes())
    assert len(states) == 4
    for name, state in states.items():
        expected = jax.eval_shape(cases.OPTIMIZERS[name]().init, cases.gradients(0))
        chex.assert_trees_all_equal_shapes_and_dtypes(state, expected)
        assert set(mup.diagnostics(state)) == set(cases.SHAPES)


def test_every_pinned_reading_still_has_its_test():
    for name in json.loads((cases.FORMAT_1 / "readings.json").read_text(encoding="utf-8")):
        file, test = name.partition("[")[0].split("::")
        source = (cases.FORMAT_1.parents[1] / "spec" / file).read_text(encoding="utf-8")
        assert f"def {test}(" in source
