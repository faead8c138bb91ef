"""Says why a reading by name may be wrong. It changes no reading."""

import collections
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes, fan, sizes, squeezed
from optax_mup._spec.names.head_doubts import head_doubts
from optax_mup._spec.names.heads import token_tables
from optax_mup._spec.rules import Rule, settles

_SET_VALUE = (
    "Named or shaped like a value that is set on purpose, such as a temperature or a decay rate, "
    "but bounded like a weight, and redrawn if it is a matrix. "
    "`mup.Rule('bias', constrained=False)` spares it"
)
_UNNAMED_MATRIX = "Taken for a matrix by shape alone, so its role and its orientation are guesses"
_UNNAMED_VECTOR = "Taken for a bias, but its name does not say so, and it may be a gain"
_NO_GAIN = "Taken for a gain by its name, but shaped like a matrix"
_ORIENTATION = "No bias shows whether it is (in, out) or (out, in)"
_TURNED = "Read as (in, out), but the stream's width suggests (out, in)"
_STACK = "Read as a stack of layers, but it may be one fused matrix, such as (D, 2, F)"
_CUT = "Cut into equal runs by its name, but its projections may interleave or differ in size"
_UNCUT = "Kept whole, but shaped like several fused projections, which `split_out` would separate"
_TYPE = (
    "Read by name, against what its NNX layer's type says. An optimizer sees the types only with "
    "`mup.Layout(model=model)`"
)


@dataclass(frozen=True)
class _Model:
    shapes: Shapes
    readings: Mapping[str, Reading]

    def fans(self, path: str) -> tuple[int, int]:
        shape, reading = self.shapes.of[path], self.readings[path]
        return fan(shape, reading.in_axes), fan(shape, reading.out_axes)

    def stack(self, path: str) -> list[int]:
        own = self.readings[path].in_axes + self.readings[path].out_axes
        return [size for axis, size in enumerate(self.shapes.of[path]) if axis not in own]

    @functools.cached_property
    def depths(self) -> set[int]:
        """The lengths of the stacks that hold both matrices and vectors, as real layers do."""
        found = {True: set(), False: set()}
        for path, reading in self.readings.items():
            found[bool(reading.in_axes)].update(self.stack(path))
        return found[True] & found[False]

    @functools.cached_property
    def bias_sides(self) -> dict[str, set[bool]]:
        """For each name of kernels, whether their biases fit the first axis, another, or both."""
        found = collections.defaultdict(set)
        for path in self.shapes.bias_of.keys() & self.readings.keys():
            side = self.shapes.bias_side(path)
            if side is not None and self.readings[path].role in ("hidden", "head"):
                found[words.own_name(path)].add(side == 0)
        return found

    @functools.cached_property
    def fans_by_module(self) -> dict[str, set[tuple[int, int]]]:
        found = collections.defaultdict(set)
        for path, reading in self.readings.items():
            if reading.role == "hidden":
                found[words.scope(words.layer_of(path))].add(self.fans(path))
        return found

    @functools.cached_property
    def inputs(self) -> set[int]:
        matrices = (p for p, reading in self.readings.items() if reading.role in ("hidden", "head"))
        return {self.fans(path)[0] for path in matrices}

    @functools.cached_property
    def vocabularies(self) -> set[int]:
        return {self.fans(path)[0] for path in token_tables(self.readings)}


def doubts(
    shapes: Shapes,
    readings: Mapping[str, Reading],
    rules: Mapping[str, Rule],
    typed: Mapping[str, tuple[Reading, int]],
    pieces: Mapping[str, int],
    traced: Collection[str],
) -> dict[str, str]:
    """The doubt of each path that has one.

    `typed` is what layer types say, whether or not the readings followed them. `pieces` holds the
    matrices that no rule cuts. A type says neither that a layer is the head nor what it fuses.
    """
    model, found = _Model(shapes, readings), {}
    heads = head_doubts(shapes, readings)
    for path, reading in readings.items():
        rule = rules.get(path, Rule())
        if path in traced or rule.frozen or not math.prod(shapes.of[path]):
            continue
        known, groups = typed.get(path, (None, 1))
        if settles(rule):
            doubt = ""
        elif known is None:
            doubt = _by_name(model, path, rule, pieces.get(path) == 1) or heads.get(path, "")
        else:
            role = "hidden" if reading.role == "head" else reading.role
            cut = groups == 1 or pieces.get(path, groups) == groups
            agrees = (role, *reading[1:3]) == known[:3] and cut
            doubt = heads.get(path, "") if agrees else _TYPE
        if not doubt and groups == 1 and pieces.get(path, 1) > 1:
            # An axis of its own for gate and up leaves nothing to guess.
            plain = len(reading.out_axes) > 1 and words.layer_has(path, "gate")
            doubt = "" if plain else _CUT
        if doubt:
            found[path] = doubt
    return found


def _by_name(model: _Model, path: str, rule: Rule, whole: bool) -> str:
    shapes, reading = model.shapes, model.readings[path]
    kind = shapes.kinds[path]
    if _is_set_value(model, path):
        spared = rule.radius is not None or (rule.constrained is False and not reading.in_axes)
        return "" if spared else _SET_VALUE
    if reading.role == "bias":
        named = words.layer_has(path, "cls", "token") or words.split(words.own_name(path)) == ("b",)
        return "" if kind == "bias" or named or rule.constrained is False else _UNNAMED_VECTOR
    if reading.role == "gain":
        lengths = [size for size in model.stack(path) if size not in model.depths]
        lengths += sizes(shapes.of[path], reading.out_axes)
        matrix = len(squeezed(tuple(lengths))) > 1 and not words.is_in_named_stack(path)
        matrix = matrix or len(squeezed(sizes(shapes.of[path], reading.out_axes))) > 1
        return _NO_GAIN if matrix and not reading.in_axes and not words.is_plain_gain(path) else ""
    if kind == "embedding":
        return ""
    if _is_unlikely_stack(model, path):
        return _STACK
    if len(reading.in_axes + reading.out_axes) == 2 and _is_turned(model, path):
        return _TURNED
    if kind is None and not words.has(path, "lora"):
        if words.reads_stream(path) is None:
            both_widths = len(shapes.widths(path, shapes.own[path])) > 1
            return "" if both_widths and len(set(model.fans(path))) == 1 else _UNNAMED_MATRIX
        if len(shapes.own[path]) == 2 and len(set(model.fans(path))) == 2:
            return _ORIENTATION
    if _lacks_orientation(model, path):
        return _ORIENTATION
    return _UNCUT if whole and _looks_fused(model, path) else ""


def _is_set_value(model: _Model, path: str) -> bool:
    shapes, reading = model.shapes, model.readings[path]
    if path in shapes.kernel_of:
        # A state-space layer keeps its time steps in this bias.
        return words.layer_has(path, "dt")
    if shapes.kinds[path] in ("kernel", "embedding"):
        return False
    scalar = not shapes.own[path] or shapes.own_shape(path) == (1,)
    return words.is_set_value(path) or (scalar and not reading.in_axes)


def _is_unlikely_stack(model: _Model, path: str) -> bool:
    """Whether a stack axis has no witness: no norm or bias that shares it, no name and no width."""
    stack = model.stack(path)
    if not stack or model.shapes.other:
        return False
    alone = [size for size in stack if size not in model.depths]
    named = words.has(path, "expert", "experts", "moe")
    named += len(alone) == len(stack) and words.is_in_named_stack(path)
    return len(alone) > named or model.fans(path)[0] <= 3 < max(alone, default=0)


def _is_turned(model: _Model, path: str) -> bool:
    """Whether the stream's width is on the side where this layer cannot have it."""
    fan_in, fan_out = model.fans(path)
    shapes, width = model.shapes, model.shapes.stream_width
    if shapes.bias_side(path) is not None or fan_in == fan_out:
        return False
    if model.readings[path].out_axes < model.readings[path].in_axes:
        return False
    if model.readings[path].role == "head":
        return fan_out == width and fan_in in model.vocabularies
    in_mlp = words.has(path, "mlp", "ffn", "ff", "moe", "expert", "experts")
    if not in_mlp or words.has(path, "lora", "adapter"):
        return False
    reads = shapes.reads_stream(path)
    return reads is not None and width == (fan_out if reads else fan_in)


def _lacks_orientation(model: _Model, path: str) -> bool:
    shapes, name = model.shapes, words.own_name(path)
    if shapes.bias_side(path) is not None or len(squeezed(shapes.bias_shape(path) or ())) > 1:
        return False
    reading, sides = model.readings[path], model.bias_sides.get(name, set())
    if words.has(name, "weight", "weights"):
        # PyTorch and Equinox put the output first, and others who use this name put it last.
        return sides != {True} or reading.out_axes > reading.in_axes
    return True in sides and len(shapes.own[path]) == 2 and name not in shapes.out_first


def _looks_fused(model: _Model, path: str) -> bool:
    """Whether it has an axis for 2 or 3 parts, or only a half or a third of its output is read."""
    shape, reading = model.shapes.of[path], model.readings[path]
    if words.projects_to_heads(path) or len(reading.in_axes) > 1:
        return False
    if len(reading.out_axes) > 1:
        return shape[reading.out_axes[0]] in (2, 3) and not words.is_attention(path)
    fan_in, fan_out = model.fans(path)
    beside = model.fans_by_module[words.scope(words.layer_of(path))]
    halved = any((fan_out / parts, fan_in) in beside for parts in (2, 3))
    return halved and fan_out not in model.inputs
