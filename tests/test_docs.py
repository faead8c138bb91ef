"""Runs the Python blocks of each page in order. A block that does not fit a test is fenced `py`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mup as mup
from docs import make_api
from tests import references as ref
from tests.helpers import step_once, stepper

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def read(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return text


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.M | re.S)


def anchors(page):
    """The headings, as GitHub turns them into link targets."""
    prose = re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


# The other pages compile an optimizer for a model of their own, which takes too long.
@pytest.mark.slow_except("README.md", "layouts.md")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_learn_and_keep_their_bounds(page):
    names = {"__name__": __name__}
    for block in blocks(page):
        exec(block, names)
        # A block that trains must leave its `losses`, `params`, `state` and `layout`.
        if "grad(" in block or "losses" in block:
            first, *_, last = names.pop("losses")
            assert last < first / 2
            params, state, layout = names["params"], names["state"], names["layout"]
            assert mup.diagnostics(state), "the optimizer has no bound"
            assert mup.norm_report(params, state, layout=layout).worst <= 1.01
        if "coord_check" in block:
            assert names["check"].passed, names["check"]


@pytest.mark.slow
def test_the_manuals_resumed_run_is_the_unbroken_one(tmp_path):
    exec(blocks(ROOT / "docs/training.md")[0], names := {})
    names["folder"] = tmp_path
    assert names["train"](names["STEPS"])[-1] == names["losses"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert set(re.findall(r"(?<![\w-])mup\.(\w+)", read(page))) <= {*mup.__all__, "__version__"}


def test_the_pages_that_the_code_names_exist():
    folders = ("optax_mup", "benchmarks", "tests")
    for source in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for page in re.findall(r"docs/[\w-]+\.md", read(source)):
            assert (ROOT / page).exists(), f"{source} names {page}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", read(ROOT / "README.md")))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def defined(function):
    """A function of the page on writing transformations, without running that page's examples."""
    (block,) = (block for block in blocks(ROOT / "docs/chains.md") if f"def {function}(" in block)
    exec(block, names := {"jnp": jnp, "optax": optax, "mup": mup})
    return names[function]


def test_the_api_page_is_the_docstrings_of_every_public_name():
    assert {name.split(".")[0] for name in " ".join(make_api.SECTIONS.values()).split()} == set(
        mup.__all__
    )
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == make_api.page(), "run `make api`"


def test_the_manuals_constraint_follows_the_layout():
    layout = {"own": {"radius": 3}, "free": {"constrained": False}}
    params = dict.fromkeys(["w", *layout], np.diag(np.float32([10, 0.25])))
    new, _ = step_once(mup.per_matrix(defined("cap_columns")(), layout=layout), params, params)
    for path, cap in {"w": 1, "own": 3, "free": 20}.items():
        np.testing.assert_allclose(np.diag(new[path]), [cap, 0.5], rtol=1e-6)


@pytest.mark.parametrize("scaling", ["mup", "adam_rms"])
def test_the_manuals_normuon_follows_its_equations(scaling):
    tx = defined("normuon")(0.1, mup.Layout(step_scaling=scaling))
    weight = np.zeros((8, 24), np.float32)
    step, state, momentum, mean_square = stepper(tx), tx.init(weight), 0, 0
    for seed in range(3):
        gradient = ref.gaussian(8, 24, seed=seed) * np.linspace(0.2, 2, 24, dtype=np.float32)
        momentum = 0.95 * momentum + ref.f64(gradient)
        sign = ref.msign(gradient + 0.95 * momentum)
        mean_square = 0.95 * mean_square + 0.05 * np.mean(sign**2, axis=0)
        direction = sign / np.sqrt(mean_square)
        rms = 0.2 if scaling == "adam_rms" else ref.unit(weight) / np.sqrt(24)
        moved, state = step(weight, state, gradient)
        assert ref.distance(moved, -0.1 * rms * direction / ref.rms(direction)) < 0.01


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the notebooks' first cell where the library is missing, and gives what pip is asked."""
    cells = (json.loads(page.read_bytes())["cells"] for page in PAGES if page.suffix == ".ipynb")
    (code,) = {"".join(own[1]["source"]) for own in cells}
    (tmp_path / "my content").mkdir()
    monkeypatch.chdir(tmp_path / "my content")
    monkeypatch.setattr(mup.__spec__, "origin", None)

    def run(failing=None):
        asked = []

        def python(command, **_):
            asked.extend(command[4:])
            return subprocess.CompletedProcess(command, failing in command, stderr="no room")

        with mock.patch("subprocess.run", python):
            exec(code, {})
        return asked

    return run


def test_a_notebook_asks_for_a_wheel_on_colab(install, monkeypatch):
    with pytest.raises(FileNotFoundError, match="set SOURCE"):
        install()
    wheel = Path("optax_mup-1-py3-none-any.whl").absolute()
    for name in ("google.colab", "google.colab.files"):
        monkeypatch.setitem(sys.modules, name, mock.Mock(upload=wheel.touch))
    assert install() == [str(wheel), "matplotlib"]
    assert install(failing="import flax.nnx")[2:] == [
        "--upgrade",
        "flax",
        f"jax=={jax.__version__}",
    ]
    with pytest.raises(RuntimeError, match="no room"):
        install(failing="pip")


@pytest.mark.parametrize("clone", ["optax-mup", "optax_mup", "optax-mup-main", ".."])
def test_a_notebook_finds_a_clone(install, clone):
    Path(clone, "optax_mup").mkdir(parents=True)
    Path(clone, "optax_mup/__init__.py").touch()
    assert Path(install()[0]).samefile(clone)
