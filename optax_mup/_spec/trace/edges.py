"""Finds where a model meets its data: the layers on raw inputs, and the outputs with a target."""

from collections.abc import Iterable
from typing import NamedTuple

from optax_mup._spec.trace import linear, ops
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.uses import Use

_CARRIES_RAW = ops.MOVES | ops.JOINS | ops.SUMS


class Output(NamedTuple):
    """A head whose output is no logit, since the loss takes a target from it."""

    use: Use
    errors: list[Node]
    biases: list[str]


class Edges:
    """Each is keyed by the path of a matrix.

    Attributes:
      raw: the matrices with no other matrix or table before them.
      partly_raw: those whose input has raw data beside a layer's output, as after a concatenation.
      outputs: the heads that have a target.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles, uses = roles, roles.uses
        layers = ("product", "lookup", "window", "kernel", "token")
        deep, fed = set[Node](), set[Node]()
        for node in roles.graph.nodes:
            # A carry holds what the layers made in the loop's step before.
            looped = node.op == "carry" and node.learned
            if looped or uses.by_node(node, *layers) or not deep.isdisjoint(node.inputs):
                deep.add(node)
                carries = node.op in _CARRIES_RAW and not fed.isdisjoint(node.inputs)
            else:
                carries = node.floating and node.data
            if carries:
                fed.add(node)
        adapters = roles.structure.adapters
        self.raw: dict[str, Use] = {}
        self.partly_raw: dict[str, Use] = {}
        self.outputs: dict[str, Output] = {}
        for path, reading in roles.found.items():
            own = [use for use in uses.by_path[path] if use.kind == "product"]
            if reading.role not in ("hidden", "head") or not own:
                continue
            # The factors of one matrix, as in LoRA, share their size between them.
            if own[0].held.summed or own[0].node in adapters:
                continue
            inputs = [use.operand for use in own if use.operand in uses.active] or [own[0].operand]
            if all(x and x not in deep and (x.data or x.captured or not x.learned) for x in inputs):
                self.raw[path] = own[0]
            elif inputs[0] in fed:
                self.partly_raw[path] = own[0]
            if reading.role == "head" and (
                found := next(filter(None, map(self._output, own)), None)
            ):
                self.outputs[path] = found

    def biases(self, way: Iterable[Node]) -> list[str]:
        own = (use for node in way for use in self._roles.uses.by_node(node, "bias"))
        return list(dict.fromkeys(use.path for use in own if use.path in self._roles.found))

    def is_periodic(self, use: Use) -> bool:
        """Whether its output is an angle, whose size gives a frequency."""
        way = self._roles.structure.linear_from(use.node)
        return any(user.op in ("sin", "cos") for node in way for user in node.users)

    def _output(self, use: Use) -> Output | None:
        def passes(node: Node, operand: Node) -> bool:
            # A ReLU or a softplus keeps an output positive, and leaves a large one as it is.
            plain = node.op in ("max", "softplus", "reduce_sum")
            return plain or linear.is_linear(node, operand, self._roles.uses.active)

        def is_target(node: Node) -> bool:
            return (node.data or node.captured) and not (node.learned and node.live)

        way = list(linear.follow(use.node, passes))
        sums = [x for x in way if x.op in ops.SUMS and any(map(is_target, x.inputs))]
        # A network may add its input to its output, and only then meet the target.
        errors = [x for x in sums if len(linear.follow(x, passes).keys() & sums) == 1]
        squashed = any(x.op in ops.SQUASHES - {"softplus"} for node in way for x in node.users)
        if squashed or not errors:
            return None
        return Output(use, errors, self.biases(way))
