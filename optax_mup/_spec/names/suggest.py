"""Finds the likeliest rule for a parameter that names cannot read."""

from typing import NamedTuple

from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes, Unclear
from optax_mup._spec.param import Axes
from optax_mup._spec.rules import Rule


class Suggestion(NamedTuple):
    problem: str
    rule: Rule
    # What the rule rests on. Empty if it is only a guess.
    basis: str = ""


def as_rule(reading: Reading, pieces: int | None = None) -> Rule:
    """The rule that gives this reading."""
    in_axes, out_axes = (axes[0] if len(axes) == 1 else axes for axes in reading[1:3])
    return Rule(reading.role, in_axes=in_axes, out_axes=out_axes, split_out=pieces)


def suggest(
    shapes: Shapes, path: str, unclear: Unclear, typed: tuple[Reading, int] | None
) -> Suggestion:
    """`typed` is the reading and the number of pieces that its layer's type gives, if any."""
    if typed and unclear.rule.role in ("hidden", "gain", "bias"):
        rule = as_rule(typed[0], typed[1] if typed[1] > 1 else None)
        return Suggestion(unclear.reason, rule, "its layer's type")
    # A layer's name says which of its sides is the residual stream, whose width finds the axis.
    name, axes, shape = words.unwrapped(path), shapes.own[path], shapes.of[path]
    reads = shapes.reads_stream(path)
    if unclear.rule.role != "hidden" or len(axes) < 3 or reads is None:
        return Suggestion(*unclear)
    has_heads = words.projects_to_heads(name) or (words.is_attention(name) and not reads)
    # Gemma's (N, D, H), Flax's (D, H, K), a stack of (D, F), and for the way back (..., D).
    usual = axes[-1 if not reads else -3 if words.is_qkv(name) else -2]
    fitting = [axis for axis in axes if shape[axis] == shapes.stream_width]
    stream = usual if usual in fitting or not fitting else fitting[-1]
    inner, pieces, sure = _inner_axes(shapes, path, stream, has_heads)
    reading = Reading("hidden", *(((stream,), inner) if reads else (inner, (stream,))), "")
    basis = f"its name and the stream's width of {shapes.stream_width}"
    # Outside attention and MLPs, "out" does not say whether the third axis counts heads or layers.
    placed = has_heads or words.is_mlp(name) or words.has(name, "moe")
    sure = sure and placed and len(fitting) == 1
    return Suggestion(unclear.reason, as_rule(reading, pieces), basis if sure else "")


def _inner_axes(
    shapes: Shapes, path: str, stream: int, has_heads: bool
) -> tuple[Axes, int | None, bool]:
    """The side that is not the stream, its `split_out`, and whether that cut is certain."""
    shape, parts = shapes.of[path], words.fused_parts(words.unwrapped(path))
    others = [axis for axis in shapes.own[path] if axis != stream]
    # An axis that counts the fused projections is left out, which makes each a stacked slice.
    counters = [axis for axis in others[:-1] if shape[axis] == parts > 1]
    inner = tuple(axis for axis in others if axis not in counters[:1])[-2 if has_heads else -1 :]
    if parts == 1 or counters:
        return inner, 1 if counters else None, True
    return inner, parts if not has_heads and shape[inner[0]] % parts == 0 else 1, False
