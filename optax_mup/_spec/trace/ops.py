"""Kinds of operations, and the small patterns that every reader of the graph looks for."""

import math

from optax_mup._spec.trace.graph import Node, ancestors

# The same entries in the same places.
COPIES = {
    *("convert_element_type", "copy_p", "name", "device_put", "reduce_precision"),
    *("sharding_constraint", "layout_constraint", "reshard", "pvary", "pbroadcast"),
}
# The same entries in other places, or some of them.
MOVES = COPIES | {
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "rev", "tile", "pad"),
    *("slice", "split", "unstack", "dynamic_slice", "scanned", "collected", "shard", "all_gather"),
}
JOINS = {"concatenate", "stack", "select_n", "dynamic_update_slice", "scatter", "scatter-add"}
SUMS = {"add", "add_any", "sub"}
DOTS = {"dot_general", "ragged_dot_general"}
# Functions of one entry whose input matters by its value, and not only by its size.
SQUASHES = {"exp", "exp2", "softplus", "logistic"}
NONLINEAR = SQUASHES | {
    *("tanh", "erf", "erfc", "expm1", "log", "log1p", "sin", "cos", "tan", "atan", "sinh", "cosh"),
    *("sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "square", "abs", "sign", "lgamma"),
}
POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
CLIPS = {"max", "min", "clamp", "round", "floor"}
COMPLEX = {"complex", "real", "imag", "conj"}
ENTRYWISE = COPIES | SUMS | NONLINEAR | CLIPS | COMPLEX | {"mul", "div", "neg", "select_n"}
# A step function or the like, whose custom derivative passes a gradient to its second operand.
ENTRYWISE |= {"surrogate"}


def is_kernel(node: Node) -> bool:
    """Whether it is a program of its own, of which the jaxpr shows only inputs and outputs."""
    marks = ("pallas", "ffi_call", "callback", "custom_partitioning", "attention", "custom_call")
    return any(mark in node.op for mark in marks)


def may_hide_attention(node: Node) -> bool:
    """Whether it is a kernel with enough learned inputs for a query, a key and a value."""
    return is_kernel(node) and len(learned(node)) > 2


def dot_axes(node: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """The summed, batch and free axes of one operand of a dot. A ragged dot's groups are none."""
    groups = ()
    if node.op == "dot_general":
        summed, batch = node.params["dimension_numbers"]
    else:
        numbers = node.params["ragged_dot_dimension_numbers"]
        summed, batch = numbers.dot_dimension_numbers
        groups = numbers.rhs_group_dimensions if side else ()
    taken = {*summed[side], *batch[side], *groups}
    free = [axis for axis in range(len(node.inputs[side].shape)) if axis not in taken]
    return list(summed[side]), list(batch[side]), free


def is_contraction(node: Node) -> bool:
    return node.op in DOTS and bool(dot_axes(node, 0)[0])


def is_multiplication(node: Node) -> bool:
    """An `einsum` that sums over nothing is a dot too."""
    return node.op == "mul" or (node.op in DOTS and not is_contraction(node))


def constant_factor(node: Node) -> tuple[Node, float] | None:
    """The operand and the size of the constant, if this multiplies or divides by one."""
    if node.op not in ("mul", "div"):
        return None
    first, second = node.inputs
    if node.op == "mul" and second.constant is None:
        first, second = second, first
    if second.constant is None or not 0 < abs(second.constant) < math.inf:
        return None
    factor = abs(second.constant) ** (1 if node.op == "mul" else -1)
    # These two only undo what a sum or a mask did to the size.
    return first, 1.0 if _is_mean(first, factor) or _is_dropout(node, first, factor) else factor


def _is_mean(total: Node, factor: float) -> bool:
    while total.op in MOVES:
        total = total.inputs[0]
    if total.op == "reduce_sum":
        return math.isclose(factor * total.inputs[0].size, total.size, rel_tol=0.01)
    window = total.params["window_dimensions"] if total.op == "reduce_window_sum" else (0,)
    return math.isclose(factor * math.prod(window), 1, rel_tol=0.01)


def _is_dropout(node: Node, operand: Node, factor: float) -> bool:
    """Whether this is the division by the keep rate, just before the mask or just after it."""

    def masks(x: Node) -> bool:
        return x.op in ("mul", "select_n") and any(given.random for given in x.inputs)

    def rescales(x: Node) -> bool:
        return x.op in ("mul", "div") and x.inputs[1].constant is not None

    if factor <= 1 or masks(operand):
        return factor > 1 and operand.op == "mul"
    after = [x for x in node.users if masks(x)]
    return any(x.op == "select_n" or not any(map(rescales, x.users)) for x in after)


def origin(node: Node) -> list[Node]:
    """The node, and those that it is only a moved or scaled copy of."""
    chain = [node]
    while (scaled := constant_factor(node)) or node.op in MOVES:
        chain.append(node := scaled[0] if scaled else node.inputs[0])
    return chain


def is_one_hot(node: Node) -> bool:
    node = origin(node)[-1]
    if node.op == "select_n" and all(x.constant is not None for x in node.inputs[1:]):
        node = origin(node.inputs[0])[-1]
    return node.op == "eq"


def is_choice(node: Node) -> bool:
    """Whether it is a one-hot, a softmax, or the first with the gradient of the second."""
    node = origin(node)[-1]
    if node.op in SUMS:
        return any(map(is_one_hot, node.inputs))
    return is_one_hot(node) or (node.op == "div" and node.inputs[0].op == "exp")


def norm_size(node: Node) -> float | None:
    """If this is a norm's statistic, such as `rsqrt(mean(x²))`, the RMS that the norm gives x."""
    steps = ENTRYWISE - SQUASHES - {"mul", "square"} | MOVES | {"reduce_sum"}
    root = origin(node)[-1]
    while root.op in ("add", "max", "div", "integer_pow") and len(learned(root)) == 1:
        root = origin(learned(root)[0])[-1]
    if root.op not in ("sqrt", "rsqrt", "pow") or not root.learned:
        return None

    def before_sum(x: Node) -> bool:
        passes = x.op in steps or constant_factor(x) is not None
        return x.learned and passes and not any(user.op == "reduce_sum" for user in x.users)

    inside = ancestors([root], before_sum)
    sums = [x for x in inside if x.op == "reduce_sum"]
    if not sums:
        return None
    is_mean = any(x.op == "div" or constant_factor(x) for x in inside)
    return 1.0 if is_mean else math.sqrt(sums[0].size / max(sums[0].inputs[0].size, 1))


def learned(node: Node) -> list[Node]:
    """The inputs that pass a gradient on to parameters."""
    return [x for x in node.inputs if x.learned and x.live]
