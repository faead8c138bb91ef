"""Runs the Python blocks of each page in order. A block that does not fit a test is fenced `py`."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import optax_mup as mup
from docs import make_api
from tests import references as ref
from tests.helpers import step_once, stepper

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run_and_keep_their_bounds(page):
    names = {"__name__": __name__}
    exec("\n".join(blocks(page)), names)
    if "check" in names:
        assert names["check"].passed, names["check"]
        return
    report = mup.norm_report(names["params"], names["state"], layout=names.get("layout"))
    # The recipe starts at a quarter of its bound, and every other rule on it.
    least = 0.2 if "mup.recipe(" in blocks(page)[-1] else 0.9
    assert least < report.worst <= 1.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    assert set(re.findall(r"(?<![\w-])mup\.(\w+)", text)) <= {*mup.__all__, "__version__"}


def test_the_api_page_is_the_docstrings_of_every_public_name():
    assert {name.split(".")[0] for name in " ".join(make_api.SECTIONS.values()).split()} == set(
        mup.__all__
    )
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == make_api.page(), "run `make api`"


def test_the_manuals_constraint_follows_the_layout():
    names = {}
    exec("\n".join(blocks(ROOT / "docs/writing-a-rule.md")[::2]), names)
    layout = {"own": {"radius": 3}, "free": {"constrained": False}}
    params = dict.fromkeys(["w", *layout], np.diag(np.float32([10, 0.25])))
    new, _ = step_once(mup.per_matrix(names["cap_columns"](), layout=layout), params, params)
    for path, cap in {"w": 1, "own": 3, "free": 20}.items():
        np.testing.assert_allclose(np.diag(new[path]), [cap, 0.5], rtol=1e-6)


@pytest.mark.parametrize("scaling", ["mup", "adam_rms"])
def test_the_manuals_normuon_follows_its_equations(scaling):
    names = {}
    exec(blocks(ROOT / "docs/writing-a-rule.md")[0], names)
    tx = names["normuon"](0.1, mup.Layout(step_scaling=scaling))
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
