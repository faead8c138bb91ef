"""The error for parameters that cannot be read, and the warning for those that are in doubt."""

import collections
import re
from collections.abc import Mapping, Sequence

from optax_mup._spec.layout import Layout
from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes
from optax_mup._spec.names.suggest import Suggestion, as_rule
from optax_mup._spec.param import ParamSpec
from optax_mup._spec.patterns import Patterns, match
from optax_mup._spec.rules import Rule
from optax_mup._tables import some
from optax_mup._trees import Flat

_INFER = "`layout=mup.infer_layout(forward, params, batch)`"


def show(rules: Mapping[str, Rule]) -> str:
    """As Python source."""
    entries = [f"{pattern!r}: mup.{rule!r}" for pattern, rule in rules.items()]
    if len(entries) == 1:
        return f"{{{entries[0]}}}"
    return "{\n" + "".join(f"    {entry},\n" for entry in entries) + "}"


def condensed(rules: Mapping[str, Rule], paths: Sequence[str]) -> dict[str, Rule]:
    """With one glob for the same parameter of every layer, where that selects nothing else."""
    families = collections.defaultdict(list)
    for path in sorted(rules, key=lambda path: path.count("/")):
        scope = words.scope(words.layer_of(words.unwrapped(path)))
        families[re.sub(r"\d+", "*", scope) + path[len(scope) :]].append(path)
    found = {}
    for glob, own in families.items():
        rule = rules[own[0]]
        if len(own) > 1 and "[" not in glob:
            hits = match(Patterns(((glob, rule),)), paths, {})
            if all(rules.get(path) == rule for path in hits):
                found[glob] = rule
                continue
        found |= {path: rules[path] for path in own}
    return found


def refusal(shapes: Shapes, layout: Layout, found: Mapping[str, Suggestion]) -> ValueError:
    if shapes.masked:
        more = " Some leaves are masked: `mup.Layout(model=params)` shows the whole tree."
    elif layout.model is None and layout.other_width is None:
        more = " `mup.Layout(model=nnx_model)` or `mup.Layout(other_width=...)` may also settle it."
    else:
        more = ""
    groups = collections.defaultdict(list)
    for path, (problem, _, basis) in found.items():
        if problem:
            support = f"follows from {basis}" if basis else "is only a guess, so check it"
            groups[f"{problem}. The rule below {support}."].append(f"{path!r} {shapes.of[path]}")
    count = sum(map(len, groups.values()))
    rules = condensed({path: own.rule for path, own in found.items()}, list(shapes.of))
    lines = [
        f"Cannot tell from names what {f'{count} parameters are' if count > 1 else 'a leaf is'}. "
        f"Pass {_INFER}, which reads the forward pass.{more}",
        *(f"{'- ' * (len(groups) > 1)}{some(own)}: {text}" for text, own in groups.items()),
        f"Or {'add these to your rules' if layout.rules else 'pass these rules'}, in which an axis "
        f"that is neither in nor out is a stack axis: layout={show(rules)}",
    ]
    return ValueError(("\n" if len(groups) > 1 else " ").join(lines))


def _headless(flat: Flat, specs: Sequence[ParamSpec]) -> list[str]:
    """A tied head leaves no trace in the tree, and a missed head would look the same."""
    tables = [
        spec.path
        for spec in specs
        if spec.role == "embedding"
        and not words.is_position_table(spec.path)
        and spec.reason != "set by a rule"
        and not spec.traced
    ]
    if not tables or flat.masked or any(spec.role == "head" for spec in specs):
        return []
    return [
        f"{tables[0]!r} is an embedding, but the model seems to have no head. If the head is tied "
        "to it, scale the logits by 1 / width in the model. If there is a separate head, give it "
        "`mup.Rule(role='head')`. To end this warning, add "
        f"{show({tables[0]: Rule('embedding')})}."
    ]


def doubt_warning(
    flat: Flat, specs: Sequence[ParamSpec], more: Mapping[str, str] | None = None
) -> str:
    """Empty if there is nothing to warn of. `more` holds further doubts by path."""
    groups = collections.defaultdict(list)
    for spec in specs:
        for doubt in filter(None, (spec.doubt, (more or {}).get(spec.path))):
            groups[doubt].append(spec)
    lines = [f"- {some([repr(s.path) for s in own])}: {doubt}." for doubt, own in groups.items()]
    headless = _headless(flat, specs)
    if groups:
        spec = next(iter(groups.values()))[0]
        reading = Reading(spec.role, spec.in_axes, spec.out_axes, "")
        cut = len(spec.out_sizes) > 1 and len(set(spec.out_sizes)) == 1
        rule = as_rule(reading, len(spec.out_sizes) if cut else None)
        lines = [
            "Some parameters were read by name, and may be treated wrongly:",
            *lines,
            f"Pass {_INFER}, which reads the forward pass. Or give each a rule that corrects or "
            f"confirms its reading, as {show({spec.path: rule})} confirms the first.",
        ]
    elif headless:
        headless = [f"{headless[0]} Or pass {_INFER}, which finds a tied head and scales it."]
    return "\n".join([*headless, *lines])
