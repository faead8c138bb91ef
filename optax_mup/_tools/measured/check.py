"""Refuses a layout that the measurements contradict, with a rule for each parameter."""

import dataclasses
from typing import NamedTuple

import numpy as np

from optax_mup._spec import Layout, ParamSpec, Rule, messages
from optax_mup._spec.amend import amend, rules_by_path
from optax_mup._spec.patterns import Patterns
from optax_mup._spec.rules import NO_RULE
from optax_mup._spec.trace.forward import Forward
from optax_mup._tables import some
from optax_mup._tools.measured import claims
from optax_mup._tools.measured.claims import Measured
from optax_mup._tools.measured.evidence import Evidence
from optax_mup._tools.measured.gradients import gradients
from optax_mup._tools.measured.probes import Sizes
from optax_mup._trees import Arrays


class _Fault(NamedTuple):
    text: str
    rule: Rule


def _read_as(spec: ParamSpec) -> str:
    if spec.reading.preset:
        return "a set value"
    axes = {"in": spec.in_axes, "out": spec.out_axes, "stack": spec.stack_axes}
    listed = (f"{name} {','.join(map(str, own))}" for name, own in axes.items() if own)
    return f"{spec.role} (axes: {'; '.join(listed)})"


def _fault(
    spec: ParamSpec, traced: ParamSpec, sites: list[Measured], sizes: Sizes | None, scales: bool
) -> _Fault | None:
    trusted = traced.reading.traced and not traced.reading.doubt
    if not claims.fits(spec, traced, sites):
        telling = max(sites, key=lambda x: (x.site.kind == "lookup", x.site.kind == "product"))
        text = f"read as {_read_as(spec)}, but {claims.in_words(telling)}"
        if trusted and not traced.reading.preset and claims.fits(traced, traced, sites):
            return _Fault(text, messages.confirming(traced))
        bounded = True if traced.reading.preset else None
        return _Fault(text, dataclasses.replace(claims.as_rule(telling), constrained=bounded))
    if not (scales and trusted) or spec.reading.preset:
        return None
    if claims.loses_factor(spec, sizes):
        text = "its scale holds a muP factor, but the model normalises it, so the factor is lost"
        return _Fault(text, Rule(scale=1))
    if (times := claims.off_by(spec, traced, sizes)) == 1:
        return None
    text = (
        f"read as {spec.role} with scale {spec.scale:.3g}, so that a step changes its layer's "
        f"output {times:.3g} times as much as it should"
    )
    if spec.role != traced.role and spec.scale / times == traced.scale:
        return _Fault(text, messages.confirming(traced))
    return _Fault(text, Rule(scale=float(f"{spec.scale / times:.3g}")))


def find_faults(evidence: Evidence, layout: Layout, scales: bool) -> dict[str, _Fault]:
    """Without `scales`, any scale will do."""
    traced = amend(layout.table or {}, Patterns(), layout.step_scaling)
    specs = {path: x for path, x in (layout.specs or {}).items() if path in evidence.sites}
    tables = (path for path, spec in specs.items() if spec.role == "embedding")
    if odd := [p for p in tables if not claims.fits(specs[p], traced[p], evidence.sites[p])]:
        evidence.look_for_one_hots(odd)
    found = {
        path: _fault(spec, traced[path], evidence.sites[path], evidence.sizes.get(path), scales)
        for path, spec in specs.items()
    }
    return {path: fault for path, fault in found.items() if fault}


def check_layout(forward: Forward, weights: Arrays, layout: Layout, scales: bool) -> None:
    """`weights` are those that training starts from."""
    every = layout.specs or {}
    rules = rules_by_path(layout.table or {}, layout.patterns or Patterns())
    checked = [x for x in every.values() if rules.get(x.path, NO_RULE).checked is not False]
    unused = [
        spec.path
        for spec in checked
        if spec.frozen and rules.get(spec.path, NO_RULE).frozen is None
        if (node := forward.graph.params[spec.path]).floating and not node.live
    ]
    found = gradients(forward, weights, [x.path for x in every.values() if x.trained], unused)
    if found.broken or not np.isfinite(found.loss):
        raise ValueError(_not_finite(found.loss, found.broken))
    faults = {
        path: _Fault("read as unused, but it has a gradient", _guess(every[path]))
        for path in found.used
    }
    evidence = Evidence(forward, weights, [spec.path for spec in checked if spec.trained])
    faults |= find_faults(evidence, layout, scales)
    if faults:
        texts = {path: fault.text for path, fault in faults.items()}
        raise messages.contradicted(texts, {path: x.rule for path, x in faults.items()}, every)


def _guess(spec: ParamSpec) -> Rule:
    if len(spec.shape) < 2:
        return Rule(frozen=False)
    return Rule("hidden", in_axes=-2, out_axes=-1, frozen=False)


def _not_finite(loss: float, broken: list[str]) -> str:
    if np.isfinite(loss):
        what = f"The gradient of {some(list(map(repr, broken)))} is not finite"
        cause = "the square root or the norm of zeros, or a `where` that hides a NaN"
    else:
        what = f"The loss is {loss}"
        cause = (
            "an empty batch, an infinity in it, a label or token out of range, or a logarithm of 0"
        )
    return (
        f"{what} on this batch, so nothing could be learned. Look for "
        f"{cause}. `jax.config.update('jax_debug_nans', True)` shows where a NaN arises."
    )
