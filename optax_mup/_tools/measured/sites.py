"""Finds where a parameter, or any expression in it, meets another array."""

import heapq
import itertools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from optax_mup._spec.trace import ops
from optax_mup._spec.trace.evaluate import operands
from optax_mup._spec.trace.graph import Node, ancestors

Kind = Literal["product", "multiply", "add", "lookup", "opaque"]


class Site(NamedTuple):
    kind: Kind
    # The expression in the parameter, from the parameter itself to the operand of `node`.
    way: tuple[Node, ...]
    node: Node
    # What it meets there, unless that is a list of indices.
    other: Node | None
    # The layer's output: `node`, or the sum after it if a product is written as `sum(x * w)`.
    end: Node

    @property
    def is_convolution(self) -> bool:
        return self.node.op == "conv_general_dilated"

    @property
    def sides(self) -> list[Node]:
        """The other arrays in the expression, such as masks, constants and frozen weights."""
        return [x for node in self.way[1:] for x in operands(node) if x not in self.way]


def is_scalar(node: Node) -> bool:
    return node.constant is not None or ops.origin(node)[-1].size == 1


def is_lookup(node: Node) -> bool:
    """Whether it takes slices whose places depend on the batch."""
    picks = node.op in ("gather", "dynamic_slice")
    return picks and any(x.outside or x.learned for x in node.inputs[1:])


def _sum_after(node: Node) -> Node | None:
    while len(node.users) == 1 and node.users[0].op in ops.MOVES - {"collected"}:
        node = node.users[0]
    return node.users[0] if [x.op for x in node.users] == ["reduce_sum"] else None


def _kind(node: Node, weight: Node, others: list[Node], is_matrix: bool) -> Kind | None:
    """None if nothing is met, so that the result is just another form of the parameter."""
    if ops.is_kernel(node):
        return "opaque"
    if is_lookup(node):
        return "lookup"
    if node.op == "carry":
        return "add"
    if others and (ops.is_contraction(node) or node.op == "conv_general_dilated"):
        return "product"
    # A number on a matrix, as for fp8, leaves it a matrix. A vector may be a number's weights.
    if all(is_scalar(x) and (is_matrix or x.constant is not None) for x in others):
        return None
    if ops.is_multiplication(node) or (node.op == "div" and node.inputs[0] is weight):
        return "multiply"
    return "add" if node.op in ops.SUMS | ops.JOINS | ops.CLIPS else "opaque"


def _may_be_weight(kind: Kind, node: Node, weight: Node, others: list[Node]) -> bool:
    """Whether the result may itself be used as a weight further on."""
    if kind == "lookup":
        # The matrices of the experts that a router has picked.
        return sum(n > 1 for n in node.params["slice_sizes"]) > 1
    if kind == "opaque" or node.op == "carry":
        return False
    if kind == "product" or node.op in ("concatenate", "stack"):
        return not any(x.outside for x in others)
    copied = (x for x in ops.origin(weight) if x.op not in ("scanned", "shard"))
    repeated = node.size > min(x.size for x in (weight, *copied))
    return not repeated and not any(x.trains and _is_from_batch(x) for x in others)


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32


def _is_from_batch(node: Node) -> bool:
    """Noise on a weight comes from an argument too, but from no other than a random key."""
    seen, waiting = set[Node](), [node]
    while waiting:
        node = waiting.pop()
        if node.op in ("input", "carry") and node.data and not _is_key(node.aval.dtype):
            return True
        seen.add(node)
        waiting += [x for x in node.inputs if x.data and x not in seen]
    return False


def find_sites(parameter: Node) -> list[Site]:
    """Where it is unclear whether a layer is complete, both that place and the next are given."""
    is_matrix = sum(n > 1 for n in parameter.shape) > 1
    inside, seen, sites = {parameter}, set[Node](), list[Site]()
    waiting = [(x.order, x) for x in parameter.users]
    heapq.heapify(waiting)
    while waiting:
        if (node := heapq.heappop(waiting)[1]) in seen:
            continue
        seen.add(node)
        weight = next(x for x in node.inputs if x in inside)
        others = [x for x in node.inputs if x not in inside and x.floating]
        if kind := _kind(node, weight, others, is_matrix):
            way = tuple(sorted(ancestors([weight], inside.__contains__), key=lambda x: x.order))
            total = _sum_after(node) if kind == "multiply" else None
            sites.append(Site(kind, way, node, next(iter(others), None), total or node))
            if not _may_be_weight(kind, node, weight, others):
                continue
        inside.add(node)
        for user in node.users:
            heapq.heappush(waiting, (user.order, user))
    # A mask or a frozen matrix on the way to a product with the data does not make a layer.
    layers = [x for x in sites if x.kind == "product" and x.other and x.other.data and is_matrix]
    passed = set[Node]()
    for site in layers:
        passed.update(itertools.takewhile(lambda x: not ops.is_contraction(x), reversed(site.way)))
    return [x for x in sites if x.kind in ("product", "lookup") or x.node not in passed]


def scalars_after(site: Site) -> list[tuple[Node, int]]:
    """The numbers that multiply a layer's output but are not constants, each with its power."""
    node, found = site.end, []
    while len(node.users) == 1:
        (user,) = node.users
        others = [x for x in user.inputs if x is not node]
        if user.op == "mul" or (user.op == "div" and user.inputs[0] is node):
            if not others or others[0].learned or not is_scalar(others[0]):
                break
            if others[0].constant is None:
                found.append((others[0], 1 if user.op == "mul" else -1))
        elif user.op not in ops.MOVES and (user.op != "add" or any(x.data for x in others)):
            break
        node = user
    return found
