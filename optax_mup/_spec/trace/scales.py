"""Fits the first and last layers to the data's own scale.

muP says how sizes change with the width, and leaves every constant free. How large a first layer is
against its raw inputs, and a last one against its targets, belongs to the task. The author's first
values and one batch show both. Whatever is not known is taken to be of unit size.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_mup._spec.reading import Factor, FactorKind, Reading
from optax_mup._spec.trace.edges import Edges
from optax_mup._spec.trace.evaluate import Values, evaluate, rms, zeros_like
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.uses import Use

# A size within this factor of 1 is left alone. One beyond twice that is taken as it is.
_ORDINARY = 2.5
# With no batch to tell, a first layer this much smaller than usual was made for large inputs.
_MADE_SMALL = 1 / 50


def _unusual(size: float | None) -> float:
    """1 for an ordinary size, and the size itself for one that is far from 1.

    There is no jump between the two, so another batch or width gives nearly the same layout.
    """
    if not size:
        return 1.0
    return size ** float(np.clip(math.log2(max(size, 1 / size) / _ORDINARY), 0, 1))


def _spread_rms(x: Any) -> Array:
    """0 for an array of equal entries, which is a placeholder and says nothing."""
    return jnp.where(jnp.min(x) < jnp.max(x), rms(x), 0)


def _spreads(arrays: dict[str, Any]) -> dict[str, Array]:
    return jax.tree.map(_spread_rms, arrays)


def _measured(function: Callable[..., Any], *arguments: Any) -> dict[str, float]:
    """The sizes that `function` gives by path, but for those that are 0 or not finite."""
    # Importing this registers primitives with JAX, which `import optax_mup` must not do.
    from jax.experimental import multihost_utils

    # The values are at hand even if `infer_layout` is called inside a `jit`.
    with jax.core.eval_context():  # pyright: ignore[reportAttributeAccessIssue]
        found = jax.device_get(jax.jit(function)(*arguments))
        # Each process may have a batch of its own, but all must have one layout.
        found = multihost_utils.broadcast_one_to_all(found)
    return {path: float(x) for path, x in found.items() if 0 < x < math.inf}


class DataScales:
    """Adds factors to the readings of `table`. `readings` are those that have gained one."""

    def __init__(self, forward: Forward, roles: Roles, table: dict[str, Reading]) -> None:
        self._forward, self._roles, self._table, self._edges = forward, roles, table, Edges(roles)
        self.readings: dict[str, Reading] = {}

    def fit_outputs(self) -> None:
        """For pretrained weights, whose first layers already suit their inputs."""
        self._fit_targets(self._sizes({}))

    def fit(self, resize: bool) -> None:
        """With `resize`, a first layer that ignores how large its inputs are is drawn again."""
        forward, edges = self._forward, self._edges
        first = {path: use for path, use in edges.raw.items() if self._is_first_layer(use)}
        given = {path: forward.weights[path] for path in first if path in forward.weights}
        weights = _measured(_spreads, given) if given else {}
        sizes = self._sizes(edges.raw | (edges.partly_raw if resize else {}))
        outputs = [
            self._first_layer(use, weights.get(path), sizes.get(f"in {path}"), resize)
            for path, use in first.items()
        ]
        for path in self._table.keys() - first.keys():
            size = sizes.get(f"in {path}", 1)
            use = edges.raw.get(path) or edges.partly_raw.get(path)
            if (path in edges.raw or size > 1) and use not in self._roles.normalised:
                self._add(path, "inputs", size, 1 / _unusual(size))
        if max(outputs, default=1) > _ORDINARY:
            self._after_large_inputs()
        self._fit_targets(sizes)

    def _add(self, path: str, kind: FactorKind, size: float, value: float) -> None:
        if value == 1 and kind != "author":
            return
        old = self.readings.get(path, self._table[path])
        values = (float(f"{value:.3g}"),) * max(len(old.out_sizes), 1)
        factor = Factor(kind, float(f"{size:.3g}"), values)
        self.readings[path] = old._replace(factors=(*old.factors, factor))

    def _constant(self, path: str) -> float:
        """The model's constant on a parameter, which its scale cancels."""
        return math.prod(x.size for x in self._table[path].factors if x.kind == "constant")

    def _is_first_layer(self, use: Use) -> bool:
        """Raw data that feed attention, or a whole branch, are as wide as the model."""
        reading, output = self._table[use.path], self._roles.outputs.get(use)
        attends = output and not {"query", "key"}.isdisjoint(output.places)
        plain = all(factor.kind == "constant" for factor in reading.factors)
        return (
            reading.role == "hidden" and plain and not attends and use not in self._roles.normalised
        )

    def _first_layer(
        self, use: Use, weight: float | None, size: float | None, resize: bool
    ) -> float:
        """Takes the RMS of the author's weights and of the inputs. Returns that of the outputs."""
        path, reading, periodic = use.path, self._table[use.path], self._edges.is_periodic(use)
        fan_in, constant = reading.fan_in, self._constant(path)
        fan_out = max(reading.out_sizes, default=reading.fan_out)
        # A Gaussian matrix's spectral norm is this many times what it does to a typical input. For
        # a hidden matrix that is the same at any width, but here the inputs stay as they are.
        self._add(path, "first_layer", fan_in, 1 + math.sqrt(fan_in / fan_out))
        by_width = math.isclose(constant, math.sqrt(reading.fan_out), rel_tol=0.01) and not periodic
        # What the author's layer multiplies the RMS of its inputs by.
        gain = max(constant, 1) if weight is None else constant * weight * math.sqrt(fan_in)
        gain = 1 if by_width else gain
        # Glorot's is the least of the usual initialisers, and a third of it is still no accident.
        usual = math.sqrt(2 * fan_in / (fan_in + fan_out * _window(reading)))
        chosen = not min(usual, 1) / _ORDINARY < gain < _ORDINARY
        if size is None:
            wanted = gain if gain < min(_MADE_SMALL, usual / _ORDINARY) else _unusual(max(gain, 1))
        else:
            # However small the start, the layer must be able to reach outputs of unit size.
            wanted = _unusual(max(gain * size, 1)) / _unusual(size)
        far = size and _unusual(size) != 1 and _unusual(gain * size) != 1
        redrawn = resize and far and not periodic
        if redrawn and size:
            wanted = _unusual(max(min(gain, gain * size), 1)) / _unusual(size)
        output = _unusual(max(wanted * (size or 1), 1))
        # However large an angle is, a step should turn it by only a small part of a circle.
        angles = output if periodic else 1
        self._add(path, "angles", output, angles)
        if redrawn and size:
            self._add(path, "inputs", size, wanted)
        elif chosen or wanted != 1:
            self._add(path, "author", gain, wanted / angles)
        for bias in self._edges.biases(self._roles.structure.linear_from(use.node)):
            if self._table[bias].role == "bias" and bias not in self.readings:
                self._add(bias, "angles" if periodic else "outputs", output, output)
        return output / angles

    def _known(self, weights: dict[str, Any], arrays: list[Any]) -> Values:
        graph = self._roles.graph
        known = dict(zip(graph.inputs[len(graph.params) :], arrays, strict=True))
        for path, node in graph.params.items():
            is_gain = path in self._table and self._table[path].role == "gain"
            known[node] = weights[path] if path in weights else zeros_like(node) + int(is_gain)
        return known

    def _sizes(self, inputs: dict[str, Use]) -> dict[str, float]:
        """The RMS of each raw input, and of each error over what its head's output does to it.

        Every matrix counts as zeros here, so that only the data are left.
        """
        forward, outputs = self._forward, self._edges.outputs
        nodes = {p: x.operand for p, x in inputs.items() if x.operand}
        if forward.values is None or not (nodes or outputs):
            return {}
        products = self._roles.structure.products
        matrices = {path for path, x in self._table.items() if x.in_axes and x.role != "gain"}

        def sizes(weights: dict[str, Any], arrays: list[Any]) -> dict[str, Array]:
            known = self._known(weights, arrays) | {x: zeros_like(x) for x in products}
            errors = [x for output in outputs.values() for x in output.errors]
            values = evaluate([*nodes.values(), *errors], known)
            found = {f"in {path}": _spread_rms(values[x]) for path, x in nodes.items()}
            for path, (use, errors, _) in outputs.items():
                moved = evaluate(errors, known | {use.node: _signs(use.node)})
                each = [_reach(values[x], moved[x] - values[x]) for x in errors]
                found[f"error {path}"] = jnp.max(jnp.nan_to_num(jnp.stack(each), posinf=0))
            return found

        vectors = {path: x for path, x in forward.weights.items() if path not in matrices}
        return _measured(sizes, vectors, forward.values)

    def _after_large_inputs(self) -> None:
        """With no norm on the way, a first layer's large outputs reach the head."""
        forward, uses = self._forward, self._roles.uses
        heads = [path for path, x in self._table.items() if x.role == "head"]
        nodes = {
            path: uses.by_path[path][0].operand for path in heads if path not in self._edges.raw
        }
        nodes = {path: x for path, x in nodes.items() if x}
        if forward.values is None or len(forward.weights) < len(self._roles.graph.params):
            return

        def sizes(weights: dict[str, Any], arrays: list[Any]) -> dict[str, Array]:
            values = evaluate(nodes.values(), self._known(weights, arrays))
            return {path: rms(values[x]) for path, x in nodes.items()}

        for path, size in _measured(sizes, forward.weights, forward.values).items():
            self._add(path, "inputs", size, 1 / _unusual(max(size, 1)))

    def _fit_targets(self, sizes: dict[str, float]) -> None:
        for path, (use, _, biases) in self._edges.outputs.items():
            if size := sizes.get(f"error {path}"):
                # The size is that of the product alone, and the scale cancels a small constant.
                value = _unusual(size / abs(use.held.multiplier) * self._constant(path))
                # A matrix that the model normalises has its size from a gain.
                norm = self._roles.normalised.get(use)
                sized = [norm.gain.path] if norm and norm.gain else [] if norm else [path]
                for own in (*sized, *(x for x in biases if x not in self.readings)):
                    self._add(own, "targets", size, value)


def _window(reading: Reading) -> int:
    """The positions in a convolution's window, whose channels are taken to be its last in axis."""
    return math.prod(reading.shape[axis] for axis in reading.in_axes[:-1])


def _signs(node: Node) -> Array:
    """Entries of 1 and -1 in turn, which survive where a model subtracts its outputs' mean."""
    zeros = zeros_like(node)
    signs = 1 - 2 * (np.arange(node.shape[-1]) % 2) if node.shape else np.ones(())
    return zeros + jnp.broadcast_to(signs.astype(zeros.dtype), node.shape)


def _reach(error: Array, change: Array) -> Array:
    """How large an output must be to undo `error`, if one of unit size makes this `change`.

    It is below 1 only if every error is, since rare targets, such as rewards, must be reached too.
    """
    return jnp.clip(1, rms(error) / rms(change), jnp.max(jnp.abs(error)) / rms(change))
