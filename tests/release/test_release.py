"""What releases stored still opens: optimizer states, and the readings that those rest on."""

import ast
import json
import pickle
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import optax_mup as mup
from tests import references as ref
from tests.helpers import stepper
from tests.release import cases
from tests.spec.reading import specs

READINGS = json.loads((cases.FORMAT_1 / "readings.json").read_bytes())


def stored(prefix, folder=cases.FORMAT_1):
    with np.load(folder / "states.npz") as arrays:
        return {k.removeprefix(prefix): arrays[k] for k in arrays if k.startswith(prefix)}


def test_initialize_draws_the_same():
    chex.assert_trees_all_close(cases.named(cases.drawn()), stored("drawn"), rtol=1e-5, atol=1e-6)


@pytest.mark.slow_except("sso", "muon-decay", "fine_tune", "adamw")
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


def test_pickles_load_before_the_library_is_imported():
    code = "import pickle, sys; [pickle.load(open(name, 'rb')) for name in sys.argv[1:]]"
    files = (cases.FORMAT_1 / "states.pickle", cases.C7B892F / "layouts.pickle")
    result = subprocess.run([sys.executable, "-c", code, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_recipe_still_knows_a_stored_factor_for_depth():
    down = {"role": "hidden", "in_axes": [0], "out_axes": [1]}
    down["factors"] = {"a depth of 12 residual branches": [1 / 3]}
    text = json.dumps({"format": 2, "model": {"shapes": {"w": [4, 4]}, "traced": {"w": down}}})
    spec = mup.resolve({"w": np.eye(4)}, layout=mup.Layout.from_json(text))["w"]
    assert (spec.scale, spec.recipe_factor) == (1 / 3, 2)


@pytest.mark.parametrize("name", READINGS)
def test_names_read_as_they_did(name):
    """A state fits only the reading that it was made under."""
    layouts = json.loads((cases.C7B892F / "layouts.json").read_bytes()).get(name, {})
    for i, released in enumerate(READINGS[name]):
        shapes = {
            p: ast.literal_eval(x[x.index("(") : x.index(" in ")]) for p, x in released.items()
        }
        params = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
        layout = mup.Layout.from_json(json.dumps(layouts.get(str(i), {})))
        assert specs(params, layout) == released


def test_pickled_layouts_load():
    saved = pickle.loads((cases.C7B892F / "layouts.pickle").read_bytes())
    assert len(saved) >= 5
    for layout, text, released, recipe_factors in saved:
        assert layout == mup.Layout.from_json(text)
        params = {p: jax.ShapeDtypeStruct(x["shape"], np.float32) for p, x in released.items()}
        for path, spec in mup.resolve(params, layout=layout).items():
            assert {name: getattr(spec, name) for name in released[path]} == released[path]
            assert spec.recipe_factor == pytest.approx(recipe_factors[path])
