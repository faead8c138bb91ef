"""Prints docs/api.md from the signatures and docstrings. `make api` writes it."""

import inspect
import re
import textwrap
from typing import Any

import optax_mup as mup

SECTIONS = {
    "The one call": "prepare sweep",
    "Optimizers": "recipe transfer fine_tune sso muon_sphere muon hyperball adamw",
    "Transformations": "scale_by_msign scale_by_whitened_msign spectral_post_clip "
    "spectral_pre_decay spectral_sphere_retract renormalize logit_ceiling qk_clip per_matrix",
    "Weights and state": "initialize reparametrize state_shardings upgrade_state",
    "Layouts": "infer_layout resolve describe ParamSpec Rule Layout Layout.to_json "
    "Layout.from_json",
    "Checks": "coord_check check_chain norm_report diagnostics scalar_diagnostics",
    "Arrays": "msign mclip",
}

_TOP = """\
<!-- Made from the docstrings by `make api`. -->
# API

Everything is in `import optax_mup as mup`, and `mup.__version__` is its version. Radii and learning
rates are in [units](training.md#units). `layout=` takes a [layout or its rules](layouts.md).
"""


def _signature(name: str, thing: Any) -> str:
    if thing is mup.ParamSpec:
        return ""  # Users read these, and do not make them.
    bare = [
        given.replace(annotation=inspect.Parameter.empty)
        for given in inspect.signature(thing).parameters.values()
        if given.name != "self"
    ]
    call = textwrap.fill(f"mup.{name}{inspect.Signature(bare)}", 100, subsequent_indent="    ")
    return f"```text\n{call}\n```\n\n"


def _paragraph(text: str) -> str:
    title, _, body = text.partition("\n")
    if title == "Example:":
        return f"```pycon\n{textwrap.dedent(body)}\n```"
    if title in ("Args:", "Attributes:"):
        return re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(body), flags=re.M)
    return text


def page() -> str:
    index, entries = ["| Kind | Names |", "|---|---|"], []
    for section, names in SECTIONS.items():
        links = (f"[`{name}`](#{name.lower().replace('.', '')})" for name in names.split())
        index.append(f"| {section} | {', '.join(links)} |")
        entries.append(f"## {section}")
        for name in names.split():
            owner, _, method = name.partition(".")
            thing = getattr(getattr(mup, owner), method) if method else getattr(mup, owner)
            text = "\n\n".join(map(_paragraph, (inspect.getdoc(thing) or "").split("\n\n")))
            entries.append(f"### {name}\n\n{_signature(name, thing)}{text}")
    return "\n\n".join([_TOP.strip(), "\n".join(index), *entries]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
