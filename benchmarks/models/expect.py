"""How a model's source says that each leaf should be read, and the comparison with a layout.

Axes are spelt with one letter each: `i` for in, `o` for out and `s` for a stack.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import optax_mup as mup
from optax_mup._spec.trace.factors import BASE_BRANCHES, BASE_HEAD_SIZE

# No two are equal, so that an axis cannot be read rightly by chance.
VOCABULARY, WIDTH, INNER, LAYERS, CLASSES = 101, 48, 80, 3, 11
TOKENS = np.random.default_rng(0).integers(2, VOCABULARY, (2, 7), np.int32)
POSITIONS = np.tile(np.arange(7, dtype=np.int32), (2, 1))


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Reading:
    role: str
    axes: str
    # One number for the whole leaf, or one for each piece.
    scale: float | tuple[float, ...] = 1.0
    # Empty if the leaf is whole.
    pieces: tuple[int, ...] = ()
    interleave: int = 1
    offset: float = 0.0
    constrained: bool = True


def _role(role: str, usual_axes: str, usual_scale: float = 1.0) -> Callable[..., Reading]:
    def reading(axes: str = usual_axes, scale: Any = usual_scale, **fields: Any) -> Reading:
        return Reading(role, axes, scale, **fields)

    return reading


hidden = _role("hidden", "io")
embedding = _role("embedding", "io")
head = _role("head", "io", 8.0)
gain = _role("gain", "o")
bias = _role("bias", "o")
SET_VALUE = bias(constrained=False)
FROZEN = Reading("frozen", "")

# Regular expressions for the end of a path. The first that matches a leaf decides, and a tuple
# lists readings that are equally right.
Table = Mapping[str, Reading | tuple[Reading, ...]]


def query(head_size: int, factor: float | None = None) -> float:
    """The query's scale in a model that multiplies its logits by `factor`, usually 1 / √K."""
    return math.sqrt(BASE_HEAD_SIZE) / head_size / (factor or head_size**-0.5)


def branch(additions: int) -> float:
    return BASE_BRANCHES / additions


def tied(width: int, table_scale: float = 1.0, factor: float = 1.0) -> float:
    """The last norm's scale before tied logits that the model multiplies by `factor`."""
    return 8 / (width * table_scale * factor)


def dense(pattern: str, scale: float, axes: str = "io") -> Table:
    """A kernel and its bias."""
    return {f"{pattern}/kernel": hidden(axes, scale), f"{pattern}/bias": bias(scale=scale)}


def norm(pattern: str, scale: float = 1.0) -> Table:
    """A norm's gain and bias, under Flax's or Keras's names."""
    return {
        f"{pattern}/(scale|gamma)": gain(scale=scale),
        f"{pattern}/(bias|beta)": bias(scale=scale),
    }


@dataclass(frozen=True)
class Model:
    # Called as forward(init(), *args).
    forward: Callable[..., Any]
    init: Callable[[], Any]
    args: tuple[Any, ...]
    table: Table
    # For a bare list of arrays. Only the table sees them.
    names: Sequence[str] = ()


def mismatches(model: Model, specs: Mapping[str, mup.ParamSpec]) -> tuple[int, list[str]]:
    """The number of leaves that are right, and a line for each thing that is wrong."""
    right, lines, unused = 0, [], dict.fromkeys(model.table)
    for path, spec in specs.items():
        name = model.names[int(path.partition("/")[0])] if model.names else path
        pattern = next((p for p in model.table if re.search(f"(?:{p})$", name)), None)
        if pattern is None:
            lines.append(f"{name} {spec.shape}: no pattern matches")
            continue
        unused.pop(pattern, None)
        expected = model.table[pattern]
        readings = expected if isinstance(expected, tuple) else (expected,)
        if wrong := min((_differences(reading, spec) for reading in readings), key=len):
            lines.append(f"{name} {spec.shape}: {'; '.join(wrong)} [{spec.reason}]")
        else:
            right += 1
    return right, lines + [f"{pattern}: no leaf matches" for pattern in unused]


def _differences(reading: Reading, spec: mup.ParamSpec) -> list[str]:
    if reading == FROZEN or spec.frozen:
        return [] if (reading == FROZEN) == spec.frozen else [f"frozen is {spec.frozen}"]
    if len(reading.axes) != len(spec.shape):
        return [f"the table gives the axes {reading.axes}"]
    letters = {"i": spec.in_axes, "o": spec.out_axes, "s": spec.stack_axes}
    found = {axis: letter for letter, axes in letters.items() for axis in axes}
    # An axis of length 1 means the same on any side.
    axes = "".join(reading.axes[a] if n == 1 else found[a] for a, n in enumerate(spec.shape))
    pairs = {
        "role": (spec.role, reading.role),
        "axes": (axes, reading.axes),
        "pieces": (spec.out_sizes if len(spec.out_sizes) > 1 else (), reading.pieces),
        "in pieces": (len(spec.in_sizes), 1),
        "interleave": (spec.interleave, reading.interleave),
        "offset": (spec.offset, reading.offset),
        "constrained": (spec.constrained, reading.constrained),
    }
    wrong = [f"{key} {got}, expected {want}" for key, (got, want) in pairs.items() if got != want]
    # The tables give the scale of the step. A first layer's bound has more room than that.
    scale = spec.scale * spec.lr_multiplier
    got, want = scale * np.array(spec.piece_scales or (1.0,)), np.atleast_1d(reading.scale)
    comparable = len(got) == len(want) or 1 in (len(got), len(want))
    if not (comparable and np.allclose(got, want, rtol=1e-4, atol=0)):
        wrong.append(f"scale {got.round(4)}, expected {want.round(4)}")
    return wrong
