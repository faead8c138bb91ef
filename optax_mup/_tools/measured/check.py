"""Runs the measurements in two compiled programs, and refuses a layout that they contradict."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mup._spec import Layout, ParamSpec, Rule, messages
from optax_mup._spec.amend import amend, rules_by_path
from optax_mup._spec.patterns import Patterns
from optax_mup._spec.rules import NO_RULE
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.forward import Forward
from optax_mup._tables import some
from optax_mup._tools.measured import claims, probes
from optax_mup._tools.measured.claims import Measured
from optax_mup._tools.measured.gradients import gradients
from optax_mup._tools.measured.probes import Probes, Sizes, signature
from optax_mup._tools.measured.sites import Site, find_sites, is_lookup, scalars_after
from optax_mup._trees import Arrays

# The layers of a Python loop that share one weight are all alike, so a few sites are enough.
_MOST_SITES = 8


class _Fault(NamedTuple):
    text: str
    rule: Rule


def _distinct(sites: list[Site]) -> list[Site]:
    """A site that cannot be probed, as in integer arithmetic, supports any reading."""
    found = list({signature(site): site for site in reversed(sites)}.values())[::-1]

    def can_probe(site: Site) -> bool:
        arrays = [x for x in (site.way[-1], site.other, site.end) if x]
        reachable = not any(x.in_shard for x in (*arrays, *site.sides))
        return reachable and all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in arrays)

    few = len(found) <= _MOST_SITES
    return [site if few and can_probe(site) else site._replace(kind="opaque") for site in found]


def _needs_halves(site: Site) -> bool:
    axes = len(probes.long_axes(site.way[0]))
    return site.kind != "opaque" and axes > (site.end.op in ("mul", "div") or site.kind == "add")


def _needs_sizes(site: Site) -> bool:
    """Whether anything but plain constants lies between the parameter and its layer's output."""
    plain = (x.op in ops.MOVES or ops.constant_factor(x) or is_lookup(x) for x in site.way[1:])
    return site.kind != "opaque" and (not all(plain) or bool(scalars_after(site)))


def _has_fixed_multiplier(site: Site) -> bool:
    """It has none if it is learned, as by a norm or a second factor, or if the layer is in fp8."""
    learned = any(x.learned for x in site.sides) or any(x.op in ops.NONLINEAR for x in site.way)
    reduced = any(x.op.startswith("reduce_") for x in site.way)
    return not (learned or reduced or any(x.aval.dtype.itemsize == 1 for x in site.way))


def _measure(
    forward: Forward, weights: Arrays, specs: list[ParamSpec], scales: bool
) -> tuple[dict[str, list[Measured]], dict[str, Sizes]]:
    graph = forward.graph
    sites = {spec.path: _distinct(find_sites(graph.params[spec.path])) for spec in specs}
    alike: dict[Hashable, Site] = {
        signature(site): site for own in sites.values() for site in own if _needs_halves(site)
    }
    picking = [
        site
        for spec in specs
        if spec.role == "embedding" and all(x.kind != "lookup" for x in sites[spec.path])
        for site in sites[spec.path]
        if site.kind in ("product", "multiply")
    ]
    sized = {path: own[-1] for path, own in sites.items() if scales and own}
    sized = {path: site for path, site in sized.items() if _needs_sizes(site)}

    def run(weights: Arrays, arrays: list[Any]) -> Any:
        inputs = dict(zip(graph.inputs[len(graph.params) :], arrays, strict=True))
        for seed, (path, node) in enumerate(graph.params.items()):
            inputs[node] = probes.opened(weights[path], seed) if path in sites else weights[path]
        own = Probes(inputs)
        return (
            list(map(own.halves, alike.values())),
            list(map(own.is_one_hot, picking)),
            {path: own.sizes(site) for path, site in sized.items()},
        )

    halves, one_hot, sizes = jax.device_get(jax.jit(run)(weights, forward.values))
    halves, one_hot = (
        dict(zip(alike, halves, strict=True)),
        dict(zip(picking, one_hot, strict=True)),
    )
    measured = {
        path: [
            Measured(x, claims.read_axes(x, halves.get(signature(x))), bool(one_hot.get(x)))
            for x in own
        ]
        for path, own in sites.items()
    }
    for path, site in sized.items():
        if not _has_fixed_multiplier(site):
            sizes[path] = sizes[path]._replace(multiplier=1)
    return measured, sizes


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
        return _Fault(text, claims.as_rule(telling))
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


def check_layout(forward: Forward, weights: Arrays, layout: Layout, scales: bool) -> None:
    """`weights` are those that training starts from. Without `scales`, any scale will do."""
    table, every = layout.table or {}, layout.specs or {}
    rules = rules_by_path(table, layout.patterns or Patterns())
    traced = amend(table, Patterns(), layout.step_scaling)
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
    specs = [spec for spec in checked if spec.trained]
    measured, sizes = _measure(forward, weights, specs, scales)
    for spec in specs:
        path = spec.path
        if fault := _fault(spec, traced[path], measured[path], sizes.get(path), scales):
            faults[path] = fault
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
        what, cause = f"The loss is {loss}", "a logarithm of 0, or a label or token out of range"
    return (
        f"{what} on this batch, so nothing could be learned. Look in the model and the loss for "
        f"{cause}. `jax.config.update('jax_debug_nans', True)` shows where a NaN arises."
    )
