"""The rules of docs/contributing.md that a program can check."""

import ast
import subprocess
import sys
from pathlib import Path

import optax_mup as mup

PACKAGE = Path(mup.__file__).parent
# From the top down. A part may import itself and those after it.
LAYERS = [
    *("_lab.entry", "_lab.cli", "_lab.experiments", "_lab.train", "_lab.data", "_lab"),
    *("__init__", "_migrate.upgrade", "_migrate.recipe_1", "_migrate.pickles"),
    *("_tools", "_recipe", "_optimizers", "_rules", "_engine"),
    # Whatever opens a stored file calls the part of `_migrate` that knows its old formats.
    *("_spec.__init__", "_spec.trace", "_spec.resolve", "_spec.layout", "_migrate.layouts"),
    *("_spec.names", "_spec", "_migrate"),
    *("_linalg", "_trees", "_checks", "_tables"),
]


def layer(module):
    own = module.removeprefix("optax_mup").strip(".") or "__init__"
    return next(name for name in LAYERS if f"{own}.".startswith(f"{name}."))


def imports():
    """Every import within the package, also those inside functions."""
    for file in PACKAGE.rglob("*.py"):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from ((module, name) for name in names if name.split(".")[0] == "optax_mup")


def test_imports_point_down():
    found = list(imports())
    assert len(found) > 100
    assert not [(a, b) for a, b in found if LAYERS.index(layer(a)) > LAYERS.index(layer(b))]


def test_the_command_line_uses_only_the_public_api():
    # The trainer's old run folders are the business of `_migrate`, like every old format.
    spared = ["_migrate.runs"]
    # A run stores the recipe's defaults, so that it resumes alike if they change.
    spared += ["_recipe.defaults", "_rules.logit_ceiling.default_ceiling"]
    found = [(a, b) for a, b in imports() if b.removeprefix("optax_mup.") not in spared]
    used = {layer(b) for a, b in found if layer(a).startswith("_lab")}
    assert {name for name in used if not name.startswith("_lab")} == {"__init__", "_tables"}


def test_names_are_read_only_where_a_table_is_filled():
    readers = {layer(a) for a, b in imports() if "._spec.names" in b} - {"_spec.names"}
    assert readers == {"_spec.trace", "_spec.resolve", "_spec.layout", "_migrate.layouts"}


IMPORT = """
import sys, warnings, jax, jax.extend, optax
from jax._src import xla_bridge
from jax.interpreters import ad

def world():
    return dict(jax.config.values), list(warnings.filters), len(ad.primitive_jvps)

before = world()
import optax_mup
assert world() == before
assert not xla_bridge.backends_are_initialized()
assert not {"flax", "equinox", "pydantic", "matplotlib"} & set(sys.modules)
"""


def test_importing_loads_no_framework_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
