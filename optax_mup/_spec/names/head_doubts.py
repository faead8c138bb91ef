"""Finds the layers that may have been taken for a head wrongly, and the heads that were missed."""

import collections
import re
from collections.abc import Mapping

from optax_mup._spec.names import words
from optax_mup._spec.names.evidence import Reading, Shapes, fan, sizes
from optax_mup._spec.names.heads import token_tables

_NO_HEAD = "Taken for a head by its name, but it may feed a later layer"
_MISSED = "Taken for a hidden matrix, but it may be an output layer, which needs the role 'head'"


def head_doubts(shapes: Shapes, readings: Mapping[str, Reading]) -> dict[str, str]:
    fans = {
        path: (fan(shapes.of[path], reading.in_axes), fan(shapes.of[path], reading.out_axes))
        for path, reading in readings.items()
    }
    vocabularies = {fans[path][0] for path in token_tables(readings)}
    heads = [path for path, reading in readings.items() if reading.role == "head"]
    into_heads = collections.Counter(fans[path][0] for path in heads)

    def feeds_on(path: str) -> bool:
        fan_in, fan_out = fans[path]
        square = fan_in == fan_out
        chained = into_heads[fan_out] > square or (square and bool(vocabularies))
        return words.layer_has(path, "pre") or (chained and fan_out not in vocabularies)

    false = [path for path in heads if words.is_head(path) and feeds_on(path)]
    found = dict.fromkeys(false, _NO_HEAD)
    # A masked layer might read any output.
    if not shapes.masked:
        missed = _missed(shapes, readings, fans, len(heads) > len(false), bool(vocabularies))
        found |= dict.fromkeys(missed, _MISSED)
    return found


def _missed(
    shapes: Shapes,
    readings: Mapping[str, Reading],
    fans: Mapping[str, tuple[int, int]],
    has_head: bool,
    has_tokens: bool,
) -> list[str]:
    """Hidden matrices whose output nothing else in the model could take."""
    matrices = [path for path, reading in readings.items() if reading.role in ("hidden", "head")]
    if len(matrices) + has_tokens < 2:
        return []
    widths = {fans[path][1] for path, r in readings.items() if r.role in ("gain", "embedding")}
    channels = {path: max(sizes(shapes.of[path], readings[path].in_axes)) for path in matrices}
    taken = {*channels.values(), *(fans[path][0] for path in matrices)}
    flat_inputs = {fans[path][0] for path in matrices if len(readings[path].in_axes) == 1}

    def in_block(path: str) -> bool:
        numbered = re.search(r"\d", words.scope(words.layer_of(path)))
        return bool(numbered) or words.is_mlp(path)

    def could_be(path: str) -> bool:
        reading, fan_out = readings[path], fans[path][1]
        inner = words.is_attention(path) or words.has(path, "lora", "router", "moe", "experts")
        inner = inner or words.layer_has(path, "gate", "up") or words.fused_parts(path) > 1
        if reading.role == "head" or inner or fan_out in widths or len(reading.out_axes) > 1:
            return False
        # A dense layer may read a convolution's output, flattened.
        if len(reading.in_axes) > 1 and any(size % max(fan_out, 1) == 0 for size in flat_inputs):
            return False
        if shapes.widths(path, reading.out_axes) or words.layer_has(path, "key", "k", "v"):
            return False
        if has_head:
            # Layers whose outputs are concatenated look unread too, so a second sign is needed.
            return (fan_out == 1 or words.is_output(path)) and not (has_tokens and in_block(path))
        return not (has_tokens and in_block(path))

    candidates = list(filter(could_be, matrices))
    unread = [path for path in candidates if fans[path][1] not in taken]
    if unread or has_head or has_tokens:
        return unread
    # The model's output is as wide as its input, or as one of its layers.
    return [p for p in candidates if fans[p][1] < channels[p] and not words.layer_has(p, "down")]
