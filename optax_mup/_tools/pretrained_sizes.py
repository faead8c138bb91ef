"""Reads from the forward pass what the steps of fine-tuning need, besides each weight's own norm.

That is how deep the pretrained layers are, and which layers are new. The norm of a new head or of
LoRA's factors says nothing of how far they have to go, so their sizes come from what is near them.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from optax_mup._rules import norms
from optax_mup._rules.flat import none, widened
from optax_mup._spec import ParamSpec
from optax_mup._spec.trace import linear, ops
from optax_mup._spec.trace.evaluate import Values, evaluate, rms, zeros_like
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.graph import Graph, Node, ancestors
from optax_mup._trees import Arrays

# The spectral norm that suits LoRA's product, as a share of its base's.
_LORA_SHARE = 1 / 8


class _Lora(NamedTuple):
    """`base + change`, where the change is the product of two factors, or that times an input."""

    first: ParamSpec
    second: ParamSpec
    base: Node
    change: Node


def _is_product(node: Node) -> bool:
    return ops.is_contraction(node) or node.op in ("conv_general_dilated", "gather")


def _only_rescales(node: Node, operand: Node) -> bool:
    """Whether it only moves the operand, applies dropout, or scales it as `alpha / r` does."""
    others = (ops.origin(x)[-1] for x in node.inputs if x is not operand)
    scales = node.op in ("mul", "div", "select_n") and all(x.size == 1 or x.random for x in others)
    return scales or node.op in ops.MOVES


def _products(weight: Node) -> dict[Node, list[Node]]:
    """The products that a weight enters, each with its other operands."""
    way = linear.follow(weight, _only_rescales)
    products = (x for node in way for x in node.users if _is_product(x))
    return {node: [x for x in node.inputs if x not in way] for node in products}


def depth(graph: Graph, specs: Sequence[ParamSpec]) -> float:
    """The most hidden matrices, of those that are trained, on any one way through the model."""
    own = {}
    for spec in (spec for spec in specs if spec.hidden and spec.trained):
        for node in _products(graph.params[spec.path]):
            # A scan over layers has one product for all. A recurrent cell has no stack to scan.
            layers = (loop.length for loop in node.loops if loop.length in spec.stack_shape)
            own[node] = math.prod(layers)
    deepest: dict[Node, float] = {}
    for node in graph.nodes:
        deepest[node] = max((deepest.get(x, 0) for x in node.inputs), default=0) + own.get(node, 0)
    return max(deepest.values())


def _loras(graph: Graph, specs: Sequence[ParamSpec]) -> Iterator[_Lora]:
    """The pairs of matrices that are chained through few features, and then added to something."""
    ways = collections.defaultdict(dict)
    for spec in (spec for spec in specs if spec.role not in ("gain", "bias")):
        start = graph.params[spec.path]
        way = linear.follow(start, lambda x, last: _is_product(x) or _only_rescales(x, last))
        for node in way:
            for user in (x for x in node.users if x.op in ops.SUMS and not x.in_shard):
                ways[user, node][spec] = way
    for (total, change), own in ways.items():
        base = next((x for x in total.inputs if x is not change), change)
        is_bias = sum(n > 1 for n in ops.origin(base)[-1].shape) < 2 and not base.data
        # Attention's values and output are chained too, but with a third product between them.
        between = ancestors([change], set().union(*own.values()).__contains__)
        if len(own) == 2 and sum(map(_is_product, between)) <= 2 and not is_bias:
            for first, second in itertools.permutations(own):
                if first.reading.fan_in > first.reading.fan_out == second.reading.fan_in:
                    yield _Lora(first, second, base, change)


def _noise(node: Node, seed: int) -> Array:
    """Entries of 1 and -1, with the node's dtype and sharding."""
    zeros = zeros_like(node)
    return zeros + jax.random.rademacher(jax.random.key(seed), node.shape, zeros.dtype)


def _made_from(node: Node) -> set[Node]:
    """Its ancestors, but not those in a loop's earlier steps, which would be the whole body."""
    return ancestors([node], lambda x: x.order <= node.order)


def _lora_sizes(lora: _Lora, graph: Graph, inputs: Values) -> Arrays:
    """The larger factor keeps its size, and the other gets what their product then needs.

    Both are 0 if the product is already as large as the base, as in a pretrained factorisation.
    """
    specs = first, second = lora.first, lora.second
    both = _made_from(lora.base) & _made_from(lora.change)
    # With noise as their input, `xW + xAB` compares the same sizes as `x(W + AB)` does.
    shared = [x for x in both if x.floating and x.size > 1 and not x.in_shard]
    probed = [graph.params[spec.path] for spec in specs]
    probed += sorted(shared, key=lambda x: x.order)[-1:]
    known = {x: _noise(x, seed) for seed, x in enumerate(probed)}
    found = evaluate([lora.base, lora.change], inputs | known)
    # From Frobenius norms to spectral ones. The base is taken to have the spectrum of noise.
    rows, rank, columns = first.reading.fan_in, second.reading.fan_in, second.reading.fan_out
    base = rms(found[lora.base]) * (rows**-0.5 + columns**-0.5)
    change = rms(found[lora.change]) * rank**-0.5
    units = [spec.pieces[0].rms_unit for spec in specs]
    product = base / (change * math.prod(units))
    own = [rms(inputs[x]) / unit for x, unit in zip(probed, units, strict=False)]
    larger = jnp.maximum(*own)
    is_new = (larger > 0) & (own[0] * own[1] < product) & jnp.isfinite(product)
    smaller = _LORA_SHARE * product / larger
    return {
        spec.path: jnp.where(is_new, jnp.where(size == larger, size, smaller), 0)
        for spec, size in zip(specs, own, strict=True)
    }


def _is_noise(spec: ParamSpec, weight: Array) -> Array:
    """Whether its spectral norm is within a random matrix's. Training takes a head past that."""
    weights = widened({spec.path: weight}, {spec.path: weight})
    whole = dataclasses.replace(spec, role="hidden")
    norm = norms.measure(weights, [whole], none)[spec.path]["norm"]
    # A random matrix's is `√rows + √columns` times the RMS of its entries, give or take 1.
    edge = math.sqrt(spec.reading.fan_in) + math.sqrt(spec.reading.fan_out) + 2
    return jnp.max(norm) <= edge * rms(weight)


def _features(head: Node) -> Node | None:
    """The activation that a head multiplies."""
    return next((x for own in _products(head).values() for x in own if not x.in_shard), None)


def _biases(head: Node) -> set[Node]:
    """What is added to a head's product, as it was before any broadcast."""
    ways = (linear.follow(node, _only_rescales) for node in _products(head))
    sums = (x for way in ways for node in way for x in node.users if x.op in ops.SUMS)
    return {ops.origin(x)[-1] for node in sums for x in node.inputs}


def _head_size(spec: ParamSpec, weight: Array, features: ArrayLike) -> Array:
    """A head's units are for inputs of size 1. Pooled or normalised features are far smaller."""
    size = jnp.mean(jnp.abs(features), dtype=jnp.float32)
    return jnp.where(_is_noise(spec, weight), 1 / jnp.where(size > 0, size, 1), 0)


def new_sizes(forward: Forward, specs: Sequence[ParamSpec]) -> Arrays:
    """The size in units of heads, their biases and LoRA's factors. It is 0 if one is not new."""
    graph, trained = forward.graph, [spec for spec in specs if spec.trained]
    loras = list(_loras(graph, trained))
    heads = {x: _features(graph.params[x.path]) for x in trained if x.role == "head"}

    @jax.jit
    def measure(arrays: list[Any]) -> Arrays:
        # XLA drops whatever no size depends on.
        inputs = dict(zip(graph.inputs, arrays, strict=True))
        values = evaluate(filter(None, heads.values()), inputs)
        sizes = {
            spec.path: _head_size(spec, inputs[graph.params[spec.path]], values[x] if x else 1.0)
            for spec, x in heads.items()
        }
        for head in heads:
            added = _biases(graph.params[head.path])
            biases = (x for x in trained if x.role == "bias" and graph.params[x.path] in added)
            sizes |= {x.path: jnp.sign(sizes[head.path]) for x in biases}
        for lora in loras:
            sizes |= _lora_sizes(lora, graph, inputs)
        return sizes

    return jax.device_get(measure([*forward.weights.values(), *(forward.values or ())]))
