"""What the library makes of a model, in a form that a test can state in one line."""

import optax_mup as mup


def specs(params, layout=None):
    """By path, all that decides a parameter's state and the size of its steps."""
    return {
        leaf.path: f"{leaf.role} {leaf.shape} in {leaf.in_axes} as {leaf.in_sizes} "
        f"out {leaf.out_axes} as {leaf.out_sizes} scale {leaf.scale}"
        for leaf in mup.resolve(params, layout=layout).values()
    }


def read(params, layout=None):
    """By path, the role and a letter for each axis: in, out or stack. "/3" counts pieces."""

    def summary(leaf):
        axes = range(len(leaf.shape))
        letters = ("i" if a in leaf.in_axes else "o" if a in leaf.out_axes else "s" for a in axes)
        pieces = f"/{len(leaf.pieces)}" if len(leaf.pieces) > 1 else ""
        return f"{leaf.role} {''.join(letters)}{pieces}"

    leaves = mup.resolve(params, layout=layout).values()
    return {leaf.path.removeprefix("params/"): summary(leaf) for leaf in leaves}


def under(prefix, readings):
    return {f"{prefix}/{path}": reading for path, reading in readings.items()}


def stacked(readings, axis=0):
    def insert(reading):
        role, letters = reading.split()
        return f"{role} {letters[:axis]}s{letters[axis:]}"

    return {path: insert(reading) for path, reading in readings.items()}


def without_biases(readings):
    return {path: reading for path, reading in readings.items() if not path.endswith("bias")}


DENSE = {"kernel": "hidden io", "bias": "bias o"}
HEAD = {"kernel": "head io", "bias": "bias o"}
NORM = {"scale": "gain o", "bias": "bias o"}
ATTENTION = {
    **{f"{name}/kernel": "hidden ioo" for name in ("query", "key", "value")},
    **{f"{name}/bias": "bias oo" for name in ("query", "key", "value")},
    "out/kernel": "hidden iio",
    "out/bias": "bias o",
}
