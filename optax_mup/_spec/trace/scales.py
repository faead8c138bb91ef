"""Fits the first and last layers to the data's own scale.

muP says how sizes change with the width, and leaves every constant free. How large a first layer is
against its raw inputs, and a last one against its targets, belongs to the task. The author's first
values and one batch show both. Whatever is not known is taken to be of unit size.
"""

import math

import numpy as np

from optax_mup._spec.reading import Factor, FactorKind, Reading
from optax_mup._spec.trace.batch import Batch
from optax_mup._spec.trace.edges import Edges
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.uses import Use

# A size within this factor of 1 is left alone. One beyond twice that is taken as it is.
_ORDINARY = 2.5
# With no batch to tell, a first layer this much smaller than usual was made for large inputs.
_MADE_SMALL = 1 / 50
_MOST_USES = 8


def _unusual(size: float | None) -> float:
    """1 for an ordinary size, and the size itself for one that is far from 1.

    There is no jump between the two, so another batch or width gives nearly the same layout.
    """
    if not size:
        return 1.0
    return size ** float(np.clip(math.log2(max(size, 1 / size) / _ORDINARY), 0, 1))


class DataScales:
    """Adds factors to the readings of `table`. `readings` are those that have gained one."""

    def __init__(self, forward: Forward, roles: Roles, table: dict[str, Reading]) -> None:
        self._roles, self._table = roles, table
        self._edges, self._batch = Edges(roles), Batch(forward, roles)
        self.readings: dict[str, Reading] = {}

    def fit_inputs(self, resize: bool) -> None:
        """With `resize`, a first layer that ignores how large its inputs are is drawn again."""
        edges, batch = self._edges, self._batch
        seeing = edges.raw | (edges.partly_raw if resize else {})
        # The scale of a matrix that the model normalises does nothing.
        seeing = {path: own for path, own in seeing.items() if own[0] not in self._roles.normalised}
        first = [
            path for path in seeing if path in edges.raw and self._is_first_layer(seeing[path][0])
        ]
        # A scale that suits the inputs would shrink what a tied decoder gives back.
        one_way = {path: own for path, own in seeing.items() if path not in edges.both_ways}
        weights, sizes = batch.weights(first), batch.inputs(_operands(one_way))
        for path in edges.centres:
            reason = "a set value: it is compared with raw data"
            self.readings[path] = self._table[path]._replace(preset=True, reason=reason)
        outputs = [
            self._first_layer(seeing[path][0], weights.get(path), sizes.get(path), resize)
            for path in first
        ]
        for path, size in sizes.items():
            if path not in first and (path in edges.raw or size > 1):
                self._add(path, "inputs", size, 1 / _unusual(size))
        if max(outputs, default=1) > _ORDINARY:
            # With no norm on the way, a first layer's large outputs reach the head.
            heads = (path for path, x in self._table.items() if x.role == "head")
            uses = {
                path: self._roles.uses.by_path[path][:1] for path in heads if path not in seeing
            }
            for path, size in batch.inputs(_operands(uses), real=True).items():
                self._add(path, "inputs", size, 1 / _unusual(max(size, 1)))

    def fit_targets(self) -> None:
        for path, size in self._batch.targets(self._edges.outputs).items():
            use, *_, biases = self._edges.outputs[path]
            # The scale already cancels a small constant of the model's.
            value = _unusual(size * self._constant(path))
            # A matrix that the model normalises has its size from a gain.
            norm = self._roles.normalised.get(use)
            sized = [norm.gain.path] if norm and norm.gain else [] if norm else [path]
            for own in (*sized, *(x for x in biases if x not in self.readings)):
                self._add(own, "targets", size, value)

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
        return reading.role == "hidden" and plain and not attends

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
        # Glorot's size falls with the width, as muP's must not, so it is not kept.
        glorot = math.sqrt(2 * fan_in / (fan_in + fan_out * _window(reading)))
        chosen = not (1 / _ORDINARY < gain < _ORDINARY or math.isclose(gain, glorot, rel_tol=0.15))
        if size is None:
            wanted = gain if chosen and gain < _MADE_SMALL else _unusual(max(gain, 1))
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


def _operands(uses: dict[str, list[Use]]) -> dict[str, list[Node]]:
    """Of a long Python loop, a few steps from start to end."""
    few = {path: own[:: math.ceil(len(own) / _MOST_USES)] for path, own in uses.items()}
    return {path: [use.operand for use in own if use.operand] for path, own in few.items()}


def _window(reading: Reading) -> int:
    """The positions in a convolution's window, whose channels are taken to be its last in axis."""
    return math.prod(reading.shape[axis] for axis in reading.in_axes[:-1])
