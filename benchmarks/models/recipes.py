"""Runs the blocks of the manual that need packages which the tests do without."""

import re
from pathlib import Path
from typing import Any

import numpy as np

import optax_mup as mup

DOCS = Path(__file__).parents[2] / "docs"


def _run(page: str, heading: str) -> dict[str, Any]:
    text = (DOCS / page).read_text(encoding="utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names: dict[str, Any] = {"__name__": __name__}
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", section, re.M | re.S)), names)
    return names


def _trained(names: dict[str, Any], share: float) -> str:
    first, *_, last = names["losses"]
    assert last < share * first, f"the loss went from {first} to {last}"
    worst = mup.norm_report(names["params"], names["state"], layout=names["layout"]).worst
    assert worst <= 1.01, f"a weight is at {worst} times its bound"
    return f"loss {first:.3f} to {last:.3f}"


def keras() -> str:
    names = _run("training.md", "Keras 3")
    for variable, value in zip(names["model"].trainable_variables, names["params"], strict=True):
        np.testing.assert_array_equal(variable.value, value)
    return _trained(names, 0.5)


def fine_tuning() -> str:
    names = _run("fine-tuning.md", "LoRA on a Hugging Face checkpoint")
    roles = {spec.role for spec in mup.resolve(names["params"], layout=names["layout"]).values()}
    assert roles == {"hidden"}, f"LoRA's factors were read as {roles}"
    return _trained(names, 0.5)
