"""Finds the places where a muP factor may be due, but the trace cannot say how large it is."""

from optax_mup._spec.trace import linear, ops
from optax_mup._spec.trace.attention import paired
from optax_mup._spec.trace.factors import Factors
from optax_mup._spec.trace.graph import Node
from optax_mup._spec.trace.roles import Roles


def other_attention(roles: Roles, factors: Factors) -> list[str]:
    """The query of each `f(q kᵀ) v` or `q (kᵀ v)` that is no plain attention, and is not normed."""
    structure, found = roles.structure, []

    def passes(node: Node, operand: Node) -> bool:
        return node.op in ops.MOVES | ops.ENTRYWISE and node.size <= operand.size

    for node in structure.nodes:
        pair = paired(node, roles.uses) if node.op in ops.DOTS else []
        if not pair or node in structure.attentions or not all(map(factors.source, pair)):
            continue
        way = linear.follow(node, passes)
        for last in (x for own in way for x in own.users if x not in way and x.op in ops.DOTS):
            third = [x for x in paired(last, roles.uses) if x not in way and factors.source(x)]
            if third and not structure.is_normed(last):
                found.append(factors.source(pair[0] if last.inputs[0] in way else third[0]))
    return list(dict.fromkeys(found))


def _argument(node: Node) -> Node | None:
    """The single number among the arguments of which this is a copy or a power."""
    while (node := ops.origin(node)[-1]).op in ("sqrt", "rsqrt", "pow", "integer_pow", "div"):
        node = next((x for x in node.inputs if x.constant is None), node.inputs[0])
    return node if node.op == "input" and node.size == 1 and not node.learned else None


def unknown_constants(roles: Roles, factors: Factors) -> list[str]:
    """The parameters that an argument multiplies, where a Python number would count."""
    structure, found = roles.structure, dict[tuple[Node, str], set[str]]()
    for node in (x for x in structure.nodes if x.op in ("mul", "div") and x.learned):
        for number, other in node.inputs, node.inputs[::-1]:
            if argument := _argument(number):
                held = [x.path for x in roles.uses.held.get(other, ())]
                path = next(iter(held), "") or factors.source(other)
                reading = roles.found.get(path)
                # The constant of a LoRA is its author's, whichever way it is passed.
                if any(use.node in structure.adapters for use in roles.uses.by_path.get(path, ())):
                    continue
                # On an output it is a weight in the loss, or the unit of the targets.
                if reading and not reading.preset and (held or reading.role != "head"):
                    found.setdefault((argument, path), set()).add(node.op)
    # A quantiser divides by its scale and then multiplies by it, which changes no size.
    return list(dict.fromkeys(path for (_, path), met in found.items() if len(met) == 1))
