"""Finds where a model meets its data: the layers on raw inputs, and the outputs with a target."""

from collections.abc import Iterable
from typing import NamedTuple

from optax_mup._spec.trace import linear, ops
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.uses import Use

_CARRIES_RAW = ops.MOVES | ops.JOINS | ops.SUMS
# These leave a large output large. A ReLU or a softplus only keeps it positive.
_KEEPS_SIZE = {"max", "softplus", "reduce_sum", "reduce_max", "reduce_min", "cumsum"}


class Output(NamedTuple):
    """A last layer whose output is no logit, since the loss takes a target from it."""

    use: Use
    # Its output at each use, and the constants between the parameter and those.
    nodes: list[Node]
    multiplier: float
    biases: list[str]


class Edges:
    """Parameters are given by their paths.

    Attributes:
      raw: the uses of the matrices with no other matrix or table before them.
      partly_raw: of those that see raw data beside a layer's output, as after a concatenation.
      both_ways: the matrices that are also used transposed, by a derivative or a tied decoder.
      centres: the tables that are only compared with raw data, as in k-means.
      outputs: the heads that have a target, and the biases that do without a head.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles, uses, structure = roles, roles.uses, roles.structure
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

        def is_raw(x: Node | None) -> bool:
            return x is not None and x not in deep and (x.outside or not x.learned)

        self.raw: dict[str, list[Use]] = {}
        self.partly_raw: dict[str, list[Use]] = {}
        self.both_ways: set[str] = set()
        self.outputs: dict[str, Output] = {}
        for path, reading in roles.found.items():
            own = [use for use in uses.by_path[path] if use.kind == "product"]
            # The factors of one matrix, as in LoRA, share their size between them.
            if not own or own[0].held.summed or own[0].node in structure.adapters:
                continue
            # Where the model takes a derivative, a matrix also multiplies constants.
            own = [use for use in own if use.operand in uses.active] or own[:1]
            forwards = [use for use in own if use.ins <= set(reading.in_axes)] or own
            if len(forwards) < len(own):
                self.both_ways.add(path)
            if reading.role != "embedding" and all(is_raw(use.operand) for use in forwards):
                self.raw[path] = forwards
            elif reading.role != "embedding" and all(use.operand in fed for use in own):
                self.partly_raw[path] = own
            last = [use for use in own if use.node in structure.last]
            if reading.role == "head" and last and (found := self._output(last)):
                self.outputs[path] = found
        self.centres = [
            path
            for path, reading in roles.found.items()
            if reading.role == "embedding"
            if all(x.node in structure.last and is_raw(x.operand) for x in uses.by_path[path])
            if all(x.kind == "bias" for x in uses.by_path[path])
        ]
        taken = {path for output in self.outputs.values() for path in output.biases}
        for path in (p for p, x in roles.found.items() if x.role == "bias" and p not in taken):
            own = [x for x in uses.by_path[path] if x.kind == "bias" and x.node in structure.last]
            if own and (found := self._output(own)):
                self.outputs[path] = found._replace(biases=[])

    def biases(self, way: Iterable[Node]) -> list[str]:
        own = (use for node in way for use in self._roles.uses.by_node(node, "bias"))
        return list(dict.fromkeys(use.path for use in own if use.path in self._roles.found))

    def is_periodic(self, use: Use) -> bool:
        """Whether its output is an angle, whose size gives a frequency."""
        way = self._roles.structure.linear_from(use.node)
        return any(user.op in ("sin", "cos") for node in way for user in node.users)

    def _output(self, own: list[Use]) -> Output | None:
        def passes(node: Node, operand: Node) -> bool:
            return node.op in _KEEPS_SIZE or linear.is_linear(
                node, operand, self._roles.uses.active
            )

        def compares(node: Node) -> bool:
            return node.op in ops.SUMS and not all(x.trains for x in node.inputs)

        nodes, multiplier, biases = [], 1.0, []
        for use in own:
            way = linear.follow(use.node, passes)
            if any(x.op in ops.SQUASHES - {"softplus"} for node in way for x in node.users):
                return None
            if sums := [x.order for x in way if compares(x)]:
                # Outputs may be gathered from a loop's steps, or from devices, to be compared.
                before = (x for x in way if x.order < min(sums))
                gathered = (x for x in before if x.op == "collected" or "join" in x.params)
                nodes.append(max([use.node, *gathered], key=lambda x: x.order))
                multiplier = way[nodes[-1]] * abs(use.held.multiplier)
                biases += self.biases(way)
        # A kernel that has a derivative of its own has lost it in the graph.
        after = {x for node in nodes for x in linear.follow(node, lambda *_: True)}
        if not nodes or any(map(ops.is_kernel, after)):
            return None
        return Output(own[0], list(dict.fromkeys(nodes)), multiplier, list(dict.fromkeys(biases)))
