"""Measures on one batch how large a model's raw inputs are, and the outputs that its loss wants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optax_mup._spec.trace.edges import Output
from optax_mup._spec.trace.evaluate import Values, evaluate, rms, zeros_like
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles

# How far into a loop it is looked at, since a sequence may start at rest.
_MOMENTS = (0, 0.2, 0.4, 0.6, 0.8, 0.99)
# Outputs from 2^-32 to 2^32 are searched, and this many halvings find one to three digits.
_WIDEST, _HALVINGS = 32.0, 18


def _run(function: Callable[..., Any], *arguments: Any) -> dict[str, float]:
    """The sizes that `function` gives by path, but for those that are 0 or not finite."""
    # Importing this registers primitives with JAX, which `import optax_mup` must not do.
    from jax.experimental import multihost_utils

    # The values are at hand even if `infer_layout` is called inside a `jit`.
    with jax.core.eval_context():  # pyright: ignore[reportAttributeAccessIssue]
        found = jax.device_get(jax.jit(function)(*arguments))
        # Each process may have a batch of its own, but all must have one layout.
        found = multihost_utils.broadcast_one_to_all(found)
    return {path: float(x) for path, x in found.items() if 0 < x < math.inf}


def _typical_rms(arrays: Sequence[Array]) -> Array:
    """It leaves out rows of one repeated value, which are padding, and is NaN if all are alike."""
    total = count = 0
    for x in (jnp.atleast_1d(jnp.real(x)).astype(jnp.float32) for x in arrays):
        real = (jnp.min(x, -1) < jnp.max(x, -1)) | (x.shape[-1] == 1)
        total, count = total + jnp.sum(real * jnp.mean(x * x, -1)), count + jnp.sum(real)
    ends = jnp.stack([end(jnp.real(x)) for x in arrays for end in (jnp.min, jnp.max)])
    return jnp.where(jnp.min(ends) < jnp.max(ends), jnp.sqrt(total / count), jnp.nan)


@jax.jit
def _weight_sizes(weights: dict[str, Any]) -> dict[str, Array]:
    return {p: jnp.where(jnp.min(x) < jnp.max(x), rms(x), 0) for p, x in weights.items()}


def _wanted(slopes: Callable[[list[Array]], list[Array]], zeros: list[Array]) -> Array:
    """The RMS of the outputs at which the loss is least, on the line down its slope from zeros.

    For a squared error that is the targets' RMS, and for an absolute one their median. Entries that
    the loss leaves out have no slope, so they do not count. It is 0 if there is no such minimum.
    """
    first = [x.astype(jnp.float32) for x in slopes(zeros)]
    largest = jnp.max(jnp.stack([jnp.max(jnp.abs(x)) for x in first]))
    mean_square = sum(jnp.sum((x / largest) ** 2) for x in first) / sum(
        map(jnp.count_nonzero, first)
    )
    line = [-x / largest / jnp.sqrt(mean_square) for x in first]

    def along(size: Array) -> list[Array]:
        found = slopes([(size * x).astype(z.dtype) for x, z in zip(line, zeros, strict=True)])
        return [slope * x for slope, x in zip(found, line, strict=True)]

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        falls = sum(map(jnp.sum, along(2**middle))) < 0
        return jnp.where(falls, middle, ends[0]), jnp.where(falls, ends[1], middle)

    ends = jax.lax.fori_loop(0, _HALVINGS, halve, (jnp.float32(-_WIDEST), jnp.float32(_WIDEST)))
    size, beyond = 2 ** ends[1], along(4 * 2 ** ends[1])
    # A hinge only levels off. And a policy gradient pushes as many entries away as it pulls in.
    bends = [late - early * x for late, early, x in zip(beyond, first, line, strict=True)]
    convex = sum(map(jnp.sum, bends)) >= 0.9 * sum(jnp.sum(jnp.abs(x)) for x in bends)
    return jnp.where((sum(map(jnp.sum, beyond)) > 0) & convex, size, 0)


class Batch:
    """Each method gives sizes by path, and leaves out those that the values at hand do not show."""

    def __init__(self, forward: Forward, roles: Roles) -> None:
        self._forward, self._roles = forward, roles

    def weights(self, paths: Sequence[str]) -> dict[str, float]:
        """The RMS of the author's values. An array of one repeated value is a placeholder."""
        given = {path: x for path, x in self._forward.weights.items() if path in paths}
        return _run(_weight_sizes, given) if given else {}

    def inputs(self, operands: dict[str, list[Node]], real: bool = False) -> dict[str, float]:
        """The RMS of what each matrix multiplies: its raw data alone, or all of it if `real`."""

        def sizes(known: Values) -> dict[str, Array]:
            found = {}
            for path, nodes in operands.items():
                moments = _MOMENTS if any(x.looped for x in nodes) else (0,)
                values = (evaluate(nodes, known, moment) for moment in moments)
                found[path] = _typical_rms([own[x] for own in values for x in nodes])
            return found

        operands = {path: own for path, own in operands.items() if all(x.size for x in own)}
        return self._measure(sizes, real) if operands else {}

    def targets(self, outputs: dict[str, Output]) -> dict[str, float]:
        """The RMS that the loss asks of each of these outputs."""
        losses = self._roles.graph.outputs

        def size(output: Output, known: Values, moment: float) -> Array:
            def loss(values: list[Array]) -> Array:
                given = known | dict(zip(output.nodes, values, strict=True))
                return evaluate(losses[:1], given, moment)[losses[0]]

            return _wanted(jax.grad(loss), list(map(zeros_like, output.nodes))) / output.multiplier

        def sizes(known: Values) -> dict[str, Array]:
            found = {}
            for path, output in outputs.items():
                moments = _MOMENTS if any(x.loops for x in output.nodes) else (0,)
                found[path] = jnp.nanmax(jnp.stack([size(output, known, x) for x in moments]))
            return found

        outputs = {path: own for path, own in outputs.items() if all(x.size for x in own.nodes)}
        is_loss = not losses[0].shape and jnp.issubdtype(losses[0].aval.dtype, jnp.floating)
        return self._measure(sizes, real=False) if outputs and is_loss else {}

    def _measure(self, sizes: Callable[[Values], Any], real: bool) -> dict[str, float]:
        """Unless `real`, every matrix counts as zeros, so that only the data are left."""
        forward, graph, readings = self._forward, self._roles.graph, self._roles.found
        if forward.values is None or (real and len(forward.weights) < len(graph.params)):
            return {}

        def run(weights: dict[str, Any], arrays: list[Any]) -> Any:
            known = dict(zip(graph.inputs[len(graph.params) :], arrays, strict=True))
            for path, node in graph.params.items():
                is_gain = path in readings and readings[path].role == "gain"
                known[node] = weights[path] if path in weights else zeros_like(node) + int(is_gain)
            products = () if real else self._roles.structure.products
            return sizes(known | {x: zeros_like(x) for x in products})

        matrices = {path for path, x in readings.items() if x.in_axes and x.role != "gain"}
        weights = {path: x for path, x in forward.weights.items() if real or path not in matrices}
        return _run(run, weights, forward.values)
