"""The errors for parameters that cannot be read, and the warning for those that were guessed."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from optax_mup._spec.param import ParamSpec
from optax_mup._spec.patterns import Patterns, match
from optax_mup._spec.rules import Rule
from optax_mup._tables import some

_INFER = "`layout=mup.infer_layout(forward, params, batch)`, which reads the forward pass"


def confirming(spec: ParamSpec) -> Rule:
    """The rule that gives this spec's role, axes and pieces."""
    in_axes, out_axes = (x[0] if len(x) == 1 else x for x in (spec.in_axes, spec.out_axes))
    cut = len(spec.out_sizes) > 1 or spec.reading.doubt == "unknown_cut"
    return Rule(
        spec.role,
        in_axes=in_axes,
        out_axes=out_axes,
        split_out=len(spec.out_sizes) if cut else None,
        constrained=None if spec.constrained else False,
    )


def _source(rules: Mapping[str, Rule], every: Mapping[str, ParamSpec]) -> str:
    """Rules for exact paths as a dict to paste, with one glob for a parameter of many layers."""
    families, found = collections.defaultdict(list), {}
    for path in sorted(rules, key=lambda path: path.count("/")):
        families[re.sub(r"\d+(?=.*/)", "*", path)].append(path)
    for glob, paths in families.items():
        rule = rules[paths[0]]
        hits = match(Patterns(((glob, rule),)), list(every), {}) if "[" not in glob else paths
        alike = len(paths) > 1 and "[" not in glob and all(rules.get(p) == rule for p in hits)
        found |= {glob: rule} if alike else {path: rules[path] for path in paths}
    # A pattern also matches the end of a longer path, which then needs its own reading back.
    for path, hit in match(Patterns(tuple(found.items())), list(every), {}).items():
        if path not in rules:
            found[path] = Rule(frozen=False) if hit.frozen else confirming(every[path])
    entries = [f"{pattern!r}: mup.{rule!r}" for pattern, rule in found.items()]
    return f"{{{entries[0]}}}" if len(entries) == 1 else "{\n    " + ",\n    ".join(entries) + "\n}"


def _by_reason(specs: Sequence[ParamSpec]) -> list[str]:
    groups = collections.defaultdict(list)
    for spec in specs:
        groups[spec.reason].append(f"{spec.path!r} {spec.shape}")
    return [f"- {some(paths)}: {reason}." for reason, paths in groups.items()]


def untrainable(dtypes: Mapping[str, Any], every: Mapping[str, ParamSpec]) -> TypeError:
    (path, dtype), others = next(iter(dtypes.items())), len(dtypes) - 1
    return TypeError(
        f"The parameter {path!r} has dtype {dtype}, but only real floating-point parameters "
        f"can be trained. Cast it{f' and {others} more' if others else ''}, or add "
        f"{_source(dict.fromkeys(dtypes, Rule(frozen=True)), every)} to the rules."
    )


def unreadable(specs: Sequence[ParamSpec], every: Mapping[str, ParamSpec]) -> ValueError:
    guesses = _source({spec.path: confirming(spec) for spec in specs}, every)
    if any(spec.reading.traced for spec in specs):
        first = "The forward pass does not show what these parameters are:"
        last = (
            "Pass any that are not to be trained, such as fp8 scales, with the batch. For the "
            f"rest, check these guesses and add them to the call:\nrules={guesses}"
        )
    else:
        first = "Cannot tell from names what these parameters are:"
        last = (
            f"Pass {_INFER}. `mup.Layout(model=...)` may also settle an NNX model, or a tree with "
            "masked leaves. Or check these guesses, in which an axis that is neither in nor out is "
            f"a stack axis, and add them to your rules: layout={guesses}"
        )
    return ValueError("\n".join([first, *_by_reason(specs), last]))


def contradicted(
    faults: Mapping[str, str], rules: Mapping[str, Rule], every: Mapping[str, ParamSpec]
) -> ValueError:
    specs = [dataclasses.replace(every[path], reason=fault) for path, fault in faults.items()]
    lines = [
        "The layout does not agree with what the model does on this batch:",
        *_by_reason(specs),
        "Pass these rules to `prepare`, after any others. If a reading is what you want, give it "
        "`mup.Rule(checked=False)` instead.",
        f"rules={_source(rules, every)}",
    ]
    return ValueError("\n".join(lines))


def doubt_warning(specs: Sequence[ParamSpec]) -> str:
    """Empty if there is nothing to warn of."""
    if not (guessed := [spec for spec in specs if spec.reading.doubt]):
        return ""
    example = _source(
        {guessed[0].path: confirming(guessed[0])}, {spec.path: spec for spec in specs}
    )
    return "\n".join(
        [
            "Some parameters were read by name, and may be treated wrongly:",
            *_by_reason(guessed),
            f"Pass {_INFER}. Or give each a rule that corrects or confirms its reading, as "
            f"{example} confirms the first.",
        ]
    )
