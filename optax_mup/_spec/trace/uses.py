"""Follows each parameter through casts, reshapes and constants, to where the model uses it."""

import collections
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from optax_mup._spec.trace import linear, ops, views
from optax_mup._spec.trace.graph import Graph, Node
from optax_mup._spec.trace.views import View
from optax_mup._spec.trace.weights import computed_weights

# From the most telling to the least. A matrix that also enters a penalty is still a matrix.
Kind = Literal[
    "lookup", "product", "window", "kernel", "gain", "bias", "token", "preset", "unknown"
]


class Held(NamedTuple):
    """An array that is still a parameter, as `multiplier × (parameter + offset)`."""

    path: str
    view: View
    multiplier: float = 1.0
    offset: float = 0.0
    # The axes that a product with another parameter has summed over, as in LoRA's `A @ B`.
    summed: frozenset[int] = frozenset()
    # Whether the input has picked slices of it, which may yet be matrices or a table's rows.
    picked: bool = False
    # Whether it has been added to a frozen matrix, as in `W + A @ B`.
    based: bool = False


@dataclass(eq=False)
class Use:
    kind: Kind
    held: Held
    # The result, and where the parameter's axes are in it.
    node: Node
    view: View
    # The activation that it meets.
    operand: Node | None = None
    ins: set[int] = field(default_factory=set)
    outs: set[int] = field(default_factory=set)
    # The groups of a convolution.
    groups: int = 1
    # It is the first of two factors, so the result is not its own output.
    inner: bool = False
    # It counts only if the parameter has no other use of this kind or a weaker one.
    tentative: bool = False

    @property
    def path(self) -> str:
        return self.held.path


class Uses:
    """The uses of a graph's parameters, by path and by the node that results."""

    def __init__(self, graph: Graph) -> None:
        self.by_path: dict[str, list[Use]] = {path: [] for path in graph.params}
        self.at: dict[Node, list[Use]] = collections.defaultdict(list)
        self.held = {x: [Held(path, views.whole(x.shape))] for path, x in graph.params.items()}
        # The activations: all that depends on the input, or on a parameter that has been used.
        self.active: set[Node] = set()
        self._params, self._weights = graph.params, computed_weights(graph)
        for node in graph.nodes:
            for side, operand in enumerate(node.inputs if node.live else ()):
                for held in self.held.get(operand, ()) if operand.live else ():
                    self._step(held, node, side)
            used = any(map(self._makes_activation, self.by_node(node)))
            given = node.outside or used or not self.active.isdisjoint(node.inputs)
            given = given and node not in self._weights
            if given and not any(not held.picked for held in self.held.get(node, ())):
                self.active.add(node)
        for node in graph.outputs:
            for held in self.held.get(node, ()):
                self.by_path[held.path].append(
                    Use("preset", held, node, held.view, outs=held.view.axes())
                )
        self.at.clear()
        for path, own in self.by_path.items():
            self.by_path[path] = own = _settled(own, self.active)
            for use in own:
                self.at[use.node].append(use)

    def by_node(self, node: Node, *kinds: Kind) -> list[Use]:
        return [use for use in self.at.get(node, ()) if not kinds or use.kind in kinds]

    def _makes_activation(self, use: Use) -> bool:
        # A norm over the rows of a table applies its gain to their statistics, and not yet to them.
        other = use.operand
        if use.kind in ("gain", "bias") and other and other.learned and other not in self.active:
            return not use.view.is_repeated(i for i, n in enumerate(other.shape) if n > 1)
        return use.kind not in ("preset", "unknown")

    def add(self, use: Use) -> None:
        self.by_path[use.path].append(use)
        self.at[use.node].append(use)

    def _use(self, kind: Kind, held: Held, node: Node, side: int) -> Use:
        plain = kind not in ("kernel", "unknown") and node.op != "conv_general_dilated"
        view = views.moved(held.view, node, side) if plain else held.view
        others = (x for i, x in enumerate(node.inputs) if i != side)
        use = Use(kind, held, node, view, next(others, None), outs=view.axes())
        self.add(use)
        return use

    def _pass(self, held: Held, node: Node, side: int) -> None:
        held, own = held._replace(view=views.moved(held.view, node, side)), self.held.get(node, [])
        # Standardising a weight joins several copies of it.
        if not any(other.path == held.path and other.view == held.view for other in own):
            self.held[node] = [*own, held]

    def _step(self, held: Held, node: Node, side: int) -> None:
        op, others = node.op, [x for i, x in enumerate(node.inputs) if i != side and x.floating]
        meets = node not in self._weights and not self.active.isdisjoint(others)
        if op in ops.MOVES | ops.COMPLEX | {"surrogate"} or (op in ops.CLIPS and not meets):
            self._pass(held, node, side)
        elif op == "gather":
            self._gather(held, node)
        elif ops.is_contraction(node):
            self._dot(held, node, side)
        elif op == "conv_general_dilated" and side == 1:
            self._convolution(held, node)
        elif held.picked:
            return
        elif op == "neg":
            self._pass(held._replace(multiplier=-held.multiplier), node, side)
        elif op in ops.NONLINEAR or (op == "div" and side == 1):
            self._use("preset", held, node, side)
        elif op in ops.SUMS or op in ops.CLIPS or op == "div" or ops.is_multiplication(node):
            self._binary(held, node, side, meets)
        elif op in ops.JOINS and not meets:
            self._pass(held, node, side)
        elif op in ops.JOINS or op in ("carry", "conv_general_dilated"):
            self._use("token", held, node, side)
        else:
            self._use("kernel" if ops.is_kernel(node) else "unknown", held, node, side)

    def _binary(self, held: Held, node: Node, side: int, meets: bool) -> None:
        other, adds = node.inputs[1 - side], node.op in ops.SUMS or node.op in ops.CLIPS
        if node.op == "sub" and side == 1:
            held = held._replace(multiplier=-held.multiplier)
        if (constant := other.constant) is not None:
            if adds:
                shift = -constant if node.op == "sub" and side == 0 else constant
                held = held._replace(offset=held.offset + shift / held.multiplier)
            elif scaled := ops.constant_factor(node):
                sign = 1 if constant > 0 else -1
                held = held._replace(multiplier=held.multiplier * scaled[1] * sign)
            return self._pass(held, node, side)
        view = views.moved(held.view, node, side)
        if node.op in ops.SUMS and not other.trains and (held.summed or not other.learned):
            held = held._replace(based=other.size == node.size)
        # A mask, a LoRA product or a weight's own norm leaves it a weight.
        masked = len(view.axes()) > 1 and not other.learned and not other.data
        if (held.summed or not view.is_repeated()) and (masked or not meets):
            self._pass(held, node, side)
        if meets or view.is_repeated():
            sums = [x for x in node.users if x.op == "reduce_sum" and view.axes(x.params["axes"])]
            if meets and not adds and self._codebook(held._replace(view=view), node, other):
                return
            if meets and not adds and sums and len(node.users) == 1:
                # A product written out as `sum(x[..., None] * w)`.
                self._product(held._replace(view=view), sums[0], 0, list(sums[0].params["axes"]))
            else:
                self._use("bias" if adds else "gain", held, node, side)

    def _codebook(self, held: Held, node: Node, choice: Node) -> bool:
        """Reads `sum(choice[..., None] * table)` as a lookup, if that is what `node` begins."""
        view, rows = held.view, held.view.axes(i for i, n in enumerate(choice.shape) if n > 1)
        while len(node.users) == 1 and node.users[0].op in ops.MOVES:
            view = views.moved(view, node := node.users[0], 0)
        features = held.view.axes() - rows
        if [x.op for x in node.users] != ["reduce_sum"] or len(features) != 1:
            return False
        summed = view.axes(node.users[0].params["axes"])
        if found := bool(summed) and summed <= rows and ops.is_choice(choice):
            use = self._use("lookup", held._replace(view=view), node.users[0], 0)
            use.ins, use.outs = rows, features
        return found

    def _is_experts(self, node: Node, left: set[int]) -> bool:
        """Whether what a router has picked is an expert's parameter, and not a codebook's row.

        An expert's vector is added to an activation or multiplies it. A code takes its place, or is
        compared with it.
        """
        way = linear.follow(node, lambda x, _: x.op in ops.MOVES)
        met = {x.op for own in way for x in own.users if len(ops.learned(x)) > 1}
        return len(left) != 1 or ("sub" not in met and not met.isdisjoint(("add", "mul")))

    def _gather(self, held: Held, node: Node) -> None:
        indices, rows = node.inputs[1], held.view.axes(views.indexed_dims(node))
        left = views.moved(held.view, node, 0).axes()
        routed = indices.learned and self._is_experts(node, left)
        routed = routed or (indices.looped and indices.size == 1 and not indices.data)
        # Made-up tokens may all be equal, but they still have an axis of their own.
        fixed = indices.constant is not None and len(indices.shape) == 1
        if routed or fixed or not (rows - left or held.summed):
            return self._pass(held, node, 0)
        use = self._use("lookup" if rows else "product", held, node, 0)
        use.ins, use.outs = (rows, left | held.summed) if rows else (set(held.summed), left)
        use.inner = bool(rows and held.summed)
        if len(left) > 1:
            self._pass(held._replace(picked=True), node, 0)

    def _dot(self, held: Held, node: Node, side: int) -> None:
        summed, batch, _ = ops.dot_axes(node, side)
        rivals = [x for x in self.held.get(node.inputs[1 - side], ()) if not x.picked]
        # A product on the way to a weight only measures it, as a power iteration does.
        if (held.picked and rivals) or (node in self._weights and not rivals):
            return
        if not rivals or (not held.view.is_repeated() and rivals[0].view.is_repeated()):
            return self._product(held, node, side, summed, batch)
        # Two parameters meet. They are the factors of one matrix, or one is a table of queries.
        if not held.view.is_repeated():
            # A view does not show an axis of length 1, such as that of LoRA at rank 1.
            ones = {axis for axis, n in enumerate(self._params[held.path].shape) if n == 1}
            axes = held.view.axes(summed) or ones
            self._pass(held._replace(summed=held.summed | axes), node, side)
        if side == 0 or held.view.is_repeated():
            self._use("token", held, node, side).view = held.view
        else:
            self._product(held, node, side, summed, batch, tentative=True)

    def _product(
        self,
        held: Held,
        node: Node,
        side: int,
        summed: list[int],
        batch: list[int] | None = None,
        tentative: bool = False,
    ) -> None:
        ins, stack = held.view.axes(summed), held.view.axes(batch or ())
        free = ops.dot_axes(node, side)[2] if node.op in ops.DOTS else None
        outs = views.moved(held.view, node, side).axes() if free is None else held.view.axes(free)
        mixed = ins & outs or stack & (ins | outs)
        if held.summed and (mixed or held.view.is_repeated(batch or ())):
            return
        if held.picked and not (ins and outs):
            return
        kind: Kind = "unknown" if mixed else "window" if stack and free == [] else "product"
        if free and ops.is_one_hot(node.inputs[1 - side]) and ins:
            # A router's one-hot picks an expert's slice, and the input's picks a table's row.
            if node.inputs[1 - side].learned and self._is_experts(node, outs):
                return self._pass(held, node, side)
            kind = "lookup"
        use = self._use(kind, held, node, side)
        use.ins, use.outs, use.tentative = ins, stack if kind == "window" else outs, tentative
        if held.summed:
            use.inner = bool(ins)
            (use.outs if use.inner else use.ins).update(held.summed)

    def _convolution(self, held: Held, node: Node) -> None:
        numbers, groups = node.params["dimension_numbers"], node.params["feature_group_count"]
        out, channels, *window = numbers.rhs_spec
        depthwise = groups > 1 and node.inputs[1].shape[channels] == 1
        use = self._use("window" if depthwise else "product", held, node, 1)
        use.ins, use.outs = held.view.axes([channels, *window]), held.view.axes([out])
        dims = [out if dim == numbers.out_spec[1] else None for dim in range(len(node.shape))]
        use.view = held.view.arranged(dims, node.shape)
        use.groups = 1 if depthwise else groups
        if held.summed:
            use.inner = not use.outs
            (use.outs if use.inner else use.ins).update(held.summed)
        elif use.ins & use.outs:
            use.kind = "unknown"


def _settled(uses: list[Use], active: set[Node]) -> list[Use]:
    """The uses that say what the parameter is, with the most telling first."""
    if any(use.held.picked for use in uses):
        uses = [use for use in uses if use.kind != "lookup"]
    if any(use.held.summed and use.kind in ("product", "lookup") for use in uses):
        uses = [use for use in uses if not use.tentative]
    else:
        uses = [use for use in uses if not use.held.summed or use.kind == "kernel"]
    # A derivative multiplies a matrix by the identity's rows, which look like one-hots.
    summed = [use.ins for use in uses if use.kind == "product" and use.operand in active]
    uses = [
        use
        for use in uses
        if not (use.kind == "lookup" and use.node.op in ops.DOTS and use.ins in summed)
        or use.operand in active
    ]
    order = get_args(Kind)
    best = min((use.kind for use in uses), key=order.index, default=None)
    # A tied table is both looked up and multiplied.
    kept = [use for use in uses if use.kind == best or (best, use.kind) == ("lookup", "product")]
    # Where the model takes a derivative, a head is also used backwards, on a constant.
    return sorted(kept, key=lambda use: (order.index(use.kind), use.operand not in active))
