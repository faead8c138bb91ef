"""Changes a parameter, and measures what that does at a site.

Changing one half of an axis, and then the other, shows what the axis is. The halves of an in axis
read different inputs and change the same outputs. Those of an out axis read the same inputs and
change different outputs. Those of a stack have nothing in common.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_mup._engine import sharding
from optax_mup._rules.rounding import places
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.evaluate import Values, evaluate, rms, zeros_like
from optax_mup._spec.trace.graph import Node
from optax_mup._tools.measured.sites import Site, is_lookup, scalars_after

# A change as a share of the weights. It is large enough to pass through rounding and quantisation.
_CHANGE = 0.25
# The mean of a softmax over four or more choices is below this.
_MOST_SHARE = 0.26


class Halves(NamedTuple):
    """For each axis that is longer than 1."""

    # Whether both halves change the output. Only one does if the layer takes a single slice.
    present: Any
    # 0 if the halves have no entry in common, and about 0.64 if they have all. NaN if not known.
    same_outputs: Any
    same_inputs: Any


class Sizes(NamedTuple):
    # How much larger a change is in the layer than the model's constants account for.
    multiplier: Any
    # How far the layer's weight follows if the parameter grows: 1, or 0 if it is normalised.
    follows: Any


def _index(like: Array, axis: int) -> Array:
    """Each entry's place along this axis, sharded as `like` is on Explicit mesh axes."""
    return jnp.zeros_like(like, jnp.uint32) + places(like.shape, axis)


def noise(like: Array, seed: int) -> Array:
    """Uniform, with an RMS of 1. It is a hash of the index, which compiles faster than a PRNG."""
    x = jnp.full_like(like, seed, jnp.uint32)
    for axis in range(like.ndim):
        x = (x + _index(like, axis)) * np.uint32(0x9E3779B1)
        x ^= x >> 15
    x = x * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return ((x >> 8).astype(jnp.float32) / 2**23 - 1) * math.sqrt(3)


def opened(x: Array, seed: int) -> Array:
    """Small noise in place of all zeros, behind which a change to another parameter would hide."""
    return jnp.where(jnp.any(x != 0), x, (0.01 * noise(x, seed)).astype(x.dtype))


def long_axes(node: Node) -> list[int]:
    return [axis for axis, n in enumerate(node.shape) if n > 1]


def signature(site: Site) -> Hashable:
    """The same for sites whose `Halves` must be equal, as in the layers of one model."""
    nodes = (*site.way, site.node, site.end)
    order = {node: i for i, node in enumerate(nodes)}
    return tuple(
        (x.op, x.aval, x.result, str(x.params), *(order.get(y, y.aval) for y in x.inputs))
        for x in nodes
    )


def _changed(weight: Array, mask: Any = True) -> Array:
    change = _CHANGE * rms(weight) * noise(weight, 1)
    return weight + (mask * change).astype(weight.dtype)


def _overlap(a: Array, b: Array) -> Array:
    a, b = (jnp.abs(x.astype(jnp.float32)) for x in (a, b))
    return jnp.mean((a / rms(a)) * (b / rms(b)))


def _is_plain(node: Node) -> bool:
    return jnp.issubdtype(node.aval.dtype, jnp.floating) and node.aval.dtype.itemsize > 1


class Probes:
    """Measurements on the graph with these inputs. It is made inside a `jit`."""

    def __init__(self, inputs: Mapping[Node, Any]) -> None:
        self._values = dict(inputs)
        self._auto_mesh = sharding.hides_specs(sharding.mesh_of(inputs.values()))

    def _real(self, nodes: list[Node]) -> Values:
        self._values = evaluate(nodes, self._values)
        return {node: self._values[node] for node in nodes}

    def _noise_like(self, x: Array, seed: int) -> Array:
        own = noise(x, seed).astype(x.dtype)
        return sharding.sharded_like(own, x) if self._auto_mesh else own

    def _noise_for(self, node: Node) -> Array:
        """The real activation may be zeros in places, which would hide what the layer reads."""
        # Only Auto mesh axes need the forward pass, to say how the noise is sharded.
        return self._noise_like(
            self._real([node])[node] if self._auto_mesh else zeros_like(node), 2
        )

    def _around(self, site: Site) -> Values:
        """The parameter and the other arrays of its expression. Every look-up takes slice 0."""
        indices = [x for node in (*site.way, site.node) if is_lookup(node) for x in node.inputs[1:]]
        found = self._real([site.way[0], *(x for x in site.sides if x not in indices)])
        return found | {x: zeros_like(x) for x in indices}

    def halves(self, site: Site) -> Halves:
        parameter, other, known = site.way[0], site.other, self._around(site)
        rest = [x for x in site.node.inputs if x not in (*site.way, other) and x not in known]
        known |= self._real(rest)
        end = site.way[-1] if site.kind == "add" else site.end
        x = self._noise_for(other) if other and site.kind != "add" else None
        reads = other and x is not None and _is_plain(other) and _is_plain(end)

        def effect(mask: Array) -> tuple[Array, Array]:
            def change(x: Any) -> Array:
                given = known | ({other: x} if other else {})
                new = evaluate([end], given | {parameter: _changed(known[parameter], mask)})
                return new[end].astype(jnp.float32) - evaluate([end], given)[end].astype(
                    jnp.float32
                )

            if not reads:
                return change(x), jnp.zeros(())
            output, backward = jax.vjp(change, x)
            return output, backward(self._noise_like(output, 3))[0]

        def along(which: Array) -> Halves:
            index = [_index(known[parameter], axis) for axis in long_axes(parameter)]
            # 0, 1, 1, 0, 1, 0, 0, 1, and so on, so that a strided slice also has both halves.
            mask = lax.population_count(sum(x * (which == i) for i, x in enumerate(index))) % 2 == 0
            (a, a_reads), (b, b_reads) = effect(mask), effect(~mask)
            present = jnp.any(a != 0) & jnp.any(b != 0)
            return Halves(present, _overlap(a, b), _overlap(a_reads, b_reads))

        return lax.map(along, jnp.arange(len(long_axes(parameter)), dtype=jnp.int32))

    def is_one_hot(self, site: Site) -> Array:
        assert site.other is not None
        x = self._real([site.other])[site.other].astype(jnp.float32)
        soft = (jnp.min(x) >= 0) & (jnp.max(x) <= 1.01) & (jnp.mean(x) <= _MOST_SHARE)
        return (jnp.max(x) > 0) & (soft | jnp.all((x == 0) | (x == jnp.max(x))))

    def sizes(self, site: Site) -> Sizes:
        parameter, weight, known = site.way[0], site.way[-1], self._around(site)

        def used(value: Array) -> Array:
            return evaluate([weight], known | {parameter: value})[weight].astype(jnp.float32)

        value = known[parameter]
        before = used(value)
        changed = _changed(value)
        change = used(changed) - before
        # Entries that a mask or padding holds still say nothing of the multiplier.
        multiplier = rms(change) / jnp.sqrt(jnp.mean(change != 0)) / rms(changed - value)
        multiplier /= math.prod(x[1] for x in map(ops.constant_factor, site.way) if x)
        for node, power in scalars_after(site):
            multiplier *= rms(self._real([node])[node]) ** power
        return Sizes(multiplier, rms(used(2 * value) - before) / rms(before))
