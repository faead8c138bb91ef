"""Counts how many readings that are wrong on purpose the check by measurement catches."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import optax_mup as mup
from optax_mup._spec.layout import from_table
from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.measured.check import find_faults
from optax_mup._tools.measured.evidence import Evidence

KINDS = ("role", "axes", "stack", "scale")
_OTHER_ROLES: dict[str, Any] = {
    "hidden": ("embedding", "head", "gain"),
    "head": ("embedding", "hidden", "gain"),
    "embedding": ("hidden", "head"),
    "gain": ("bias",),
    "bias": ("gain",),
}


def wrong_rules(spec: mup.ParamSpec) -> Iterator[tuple[str, str, mup.Rule]]:
    """The kind, a name and the rule of each mistake that can be made with this parameter."""
    if spec.frozen or not spec.constrained:
        return
    ins, outs, stack = (
        tuple(axis for axis in axes if spec.shape[axis] > 1)
        for axes in (spec.in_axes, spec.out_axes, spec.stack_axes)
    )

    def axes(in_axes: tuple[int, ...], out_axes: tuple[int, ...]) -> mup.Rule:
        return mup.Rule(spec.role, in_axes=in_axes, out_axes=out_axes, split_out=1)

    for times in (16, 1 / 16):
        yield "scale", f"times {times:g}", mup.Rule(scale=spec.scale * times)
    is_matrix = spec.role not in ("gain", "bias")
    if is_matrix and not (ins and outs):
        return
    for role in _OTHER_ROLES[spec.role]:
        yield "role", f"{spec.role} as {role}", mup.Rule(role)
    if not is_matrix:
        return
    yield "axes", f"{spec.role} with in and out swapped", axes(outs, ins)
    if ins[1:]:
        yield "axes", "an in axis as out", axes(ins[:-1], (ins[-1], *outs))
        yield "stack", "an in axis as a stack", axes(ins[:-1], outs)
    if outs[1:]:
        yield "axes", "an out axis as in", axes((*ins, outs[0]), outs[1:])
    if stack:
        yield "stack", "a stack as in", axes((*stack, *ins), outs)
        yield "stack", "a stack as out", axes(ins, (*stack, *outs))


def count(
    loss: Callable[..., Any], params: Any, args: tuple[Any, ...], layout: mup.Layout
) -> collections.Counter[tuple[str, str, bool]]:
    """By kind, name and whether it was caught. `params` and `layout` are those of `prepare`.

    The measurements do not depend on the layout, so they are taken once, and not for each mistake.
    """
    specs, forward = mup.resolve(params, layout=layout), Forward(loss, params, args)
    evidence = Evidence(forward, forward.weights, [p for p, x in specs.items() if not x.frozen])
    mistakes, counts = collections.defaultdict(dict), collections.Counter[tuple[str, str, bool]]()
    for path, spec in specs.items():
        for kind, name, rule in wrong_rules(spec):
            mistakes[kind, name][path] = rule
    for mistake, rules in mistakes.items():
        # A pattern also matches the end of a longer path, so the other leaves are left out.
        table = {path: x for path, x in (layout.table or {}).items() if path in rules}
        ordered = dict(sorted(rules.items(), key=lambda item: item[0].count("/")))
        faults = find_faults(evidence, from_table(ordered, table, {}, "mup"), scales=True)
        counts.update((*mistake, path in faults) for path in rules)
    return counts


def summary(counts: collections.Counter[tuple[str, str, bool]]) -> str:
    lines = []
    for kind in KINDS:
        own = {key[1:]: n for key, n in counts.items() if key[0] == kind}
        caught = sum(n for (_, found), n in own.items() if found)
        missed = (f"Missed {n}: {name}" for (name, found), n in sorted(own.items()) if not found)
        lines.append(f"Wrong {kind}: {caught} of {sum(own.values())} caught. {'; '.join(missed)}")
    return "\n".join(lines)
