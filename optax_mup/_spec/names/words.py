"""What the names in a path say. Every naming convention that inference knows is in this file."""

import functools
import re
from typing import Literal

Kind = Literal["kernel", "embedding", "gain", "bias"]

_KERNEL = {"kernel", "weight", "weights", "w"}
_BIAS = {"bias", "biases", "offset", "beta"}
_GAIN = {"scale", "gain", "gamma"}
_NORM = {"norm", "ln", "bn", "layernorm", "rmsnorm", "batchnorm", "groupnorm"}
_POSITION = {"pos", "position", "positions", "positional", "posemb", "posembed", "wpe"}
_EMBEDDING = {"embedding", "embeddings", "embed", "embeds", "embedder", "emb", "wte"} | _POSITION
_HEAD = {"unembed", "unembedding", "logits", "classifier", "readout", "lmhead"}
_QKV = {"query", "key", "value", "q", "k", "v", "wq", "wk", "wv", "qkv", "wqkv", "kv"}
_OUT = {"out", "output", "o", "wo"}
_ATTENTION = {"attention", "attn", "mha"}
_DENSE = {"dense", "linear", "fc", "up", "down", "gate", "wi"}
_MLP = {"mlp", "ffn", "ff", "up", "down", "gate", "wi", "expert", "experts"}
_STACK = {"scan", "scanned", "vmap", "stack", "stacked", "layers", "blocks", "experts"}


@functools.cache
def split(name: str) -> tuple[str, ...]:
    """`"MultiHeadAttention_0"` and `"multi_head_attention"` give the same words."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def scope(path: str) -> str:
    return path.rpartition("/")[0]


def own_name(path: str) -> str:
    return path.rpartition("/")[2]


def layer_of(path: str) -> str:
    """The path that names the layer: without a last part as bare as "kernel" or "bias"."""
    own = split(own_name(path))
    return scope(path) if len(own) == 1 and own[0] in _KERNEL | _BIAS | {"b"} else path


def _layer_words(path: str) -> set[str]:
    return set(split(own_name(layer_of(path))))


def kind(path: str, rank: int | None) -> Kind | None:
    """`rank` is None for a masked leaf."""
    own, layer = split(own_name(path)), _layer_words(path)
    if own and (own[0] in _BIAS or own[-1] == "bias") and not set(own) & _POSITION:
        return "bias"
    if set(own) & _GAIN or (rank == 1 and own in (("g",), ("weight",))):
        return "gain"
    if "kernel" in own:
        return "kernel"
    if layer & _NORM and not layer & _DENSE and "b" not in own:
        return "gain"
    if is_head(path):
        return None if own == ("b",) else "kernel"
    # Haiku calls its tables "embeddings", so its "w" in a layer named after them is a projection.
    projection = own in (("w",), ("b",)) or layer & (_DENSE | {"proj", "projection", "patch"})
    if layer & _EMBEDDING and not projection:
        return "embedding"
    return "kernel" if set(own) & _KERNEL else None


def sibling_kernels(path: str) -> list[str]:
    """The paths at which the kernel of this bias could be: "w2" for "b2", "kernel" for "bias"."""
    match = re.fullmatch(r"(.*_)?(?:bias|b)(_.*|\d*|[qkvo])", own_name(path))
    if not match:
        return []
    prefix = path.removesuffix(own_name(path)) + (match[1] or "")
    return [prefix + kernel + match[2] for kernel in ("kernel", "weight", "w", "W")]


def is_head(path: str) -> bool:
    layer = [word for word in split(own_name(layer_of(path))) if word not in _KERNEL]
    output_table = set(layer) & _EMBEDDING and set(layer) & {"out", "output"}
    return bool(set(layer) & _HEAD or layer[-1:] == ["head"] or output_table)


def is_position_table(path: str) -> bool:
    return bool(set(split(path)) & (_POSITION | {"relative", "relpos", "type", "segment"}))


def is_qkv(path: str) -> bool:
    return bool(_layer_words(path) & _QKV) and "einsum" not in _layer_words(path)


def is_out(path: str) -> bool:
    return bool(_layer_words(path) & _OUT)


def is_dense(path: str) -> bool:
    """Whether the layer is named as one with a single in axis and a single out axis."""
    layer = _layer_words(path)
    return bool(layer & _DENSE) and not layer & {"general", "einsum", "conv"}


def is_mlp(path: str) -> bool:
    return bool(set(split(path)) & _MLP)


def is_inner(path: str) -> bool:
    """Whether the layer is named as a part of attention or of an MLP, and so is no head."""
    return is_qkv(path) or is_mlp(path) or bool(set(split(path)) & (_ATTENTION | {"lora"}))


def is_conv(path: str) -> bool:
    return any("conv" in word for word in _layer_words(path))


def is_depthwise(path: str) -> bool:
    return bool(_layer_words(path) & {"depthwise", "dw", "dwconv"})


def is_transposed(path: str) -> bool:
    return bool(_layer_words(path) & {"transpose", "transposed"})


def is_stack(scope: str) -> bool:
    return bool(set(split(own_name(scope))) & _STACK)


def fused_parts(path: str) -> int:
    """How many projections the layer's name says that it holds."""
    layer = _layer_words(path)
    if layer & {"qkv", "wqkv"} or layer >= {"query", "key", "value"} or layer == {"c", "attn"}:
        return 3
    return 2 if "kv" in layer or layer >= {"gate", "up"} else 1


def has(path: str, *wanted: str) -> bool:
    return not set(split(path)).isdisjoint(wanted)


def layer_has(path: str, *wanted: str) -> bool:
    return not _layer_words(path).isdisjoint(wanted)
