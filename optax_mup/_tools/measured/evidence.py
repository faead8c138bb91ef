"""Chooses the probes that a model needs, and runs them in one compiled program."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.forward import Forward
from optax_mup._tools.measured import probes
from optax_mup._tools.measured.claims import Measured, read_axes
from optax_mup._tools.measured.probes import Probes, Sizes, signature
from optax_mup._tools.measured.sites import Site, find_sites, is_lookup, scalars_after
from optax_mup._trees import Arrays

# The layers of a Python loop that share one weight are all alike, so a few sites are enough.
_MOST_SITES = 8


def _distinct(sites: list[Site]) -> list[Site]:
    """A site that cannot be probed, as in integer arithmetic, supports any reading."""
    found = list({signature(site): site for site in reversed(sites)}.values())[::-1]

    def can_probe(site: Site) -> bool:
        arrays = [x for x in (site.way[-1], site.other, site.end) if x]
        return all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in arrays)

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


class Evidence:
    """What the model does with the parameters at `paths`. No layout enters into it.

    Attributes:
      sites: by path, each place where a parameter is used, with what its axes are there.
      sizes: by path, for the parameters that pass through more than constants on their way.
    """

    def __init__(self, forward: Forward, weights: Arrays, paths: Collection[str]) -> None:
        self._forward, self._weights, self._paths = forward, weights, set(paths)
        sites = {path: _distinct(find_sites(forward.graph.params[path])) for path in paths}
        every = (site for own in sites.values() for site in own)
        alike: dict[Hashable, Site] = {signature(x): x for x in every if _needs_halves(x)}
        sized = {path: own[-1] for path, own in sites.items() if own and _needs_sizes(own[-1])}

        def measure(own: Probes) -> Any:
            halves = list(map(own.halves, alike.values()))
            return halves, {path: own.sizes(site) for path, site in sized.items()}

        found, sizes = self._run(measure)
        halves = dict(zip(alike, found, strict=True))
        self.sites = {
            path: [Measured(x, read_axes(x, halves.get(signature(x)))) for x in own]
            for path, own in sites.items()
        }
        self.sizes: dict[str, Sizes] = {
            path: own if _has_fixed_multiplier(sized[path]) else own._replace(multiplier=1)
            for path, own in sizes.items()
        }

    def look_for_one_hots(self, paths: Collection[str]) -> None:
        """Completes the `sites` of these paths. It takes a forward pass, so is done on request."""
        wanted = {
            path: [x.site for x in self.sites[path] if x.site.kind in ("product", "multiply")]
            for path in paths
        }
        found = self._run(lambda own: {p: list(map(own.is_one_hot, x)) for p, x in wanted.items()})
        for path in (path for path in paths if any(found[path])):
            self.sites[path] = [x._replace(one_hot=True) for x in self.sites[path]]

    def _run(self, measure: Callable[[Probes], Any]) -> Any:
        graph = self._forward.graph

        def run(weights: Arrays, arrays: list[Any]) -> Any:
            inputs = dict(zip(graph.inputs[len(graph.params) :], arrays, strict=True))
            for seed, (path, node) in enumerate(graph.params.items()):
                x = weights[path]
                inputs[node] = probes.opened(x, seed) if path in self._paths else x
            return measure(Probes(inputs))

        return jax.device_get(jax.jit(run)(self._weights, self._forward.values))
