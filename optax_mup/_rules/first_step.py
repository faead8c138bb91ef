"""Warns at `init` of the weights that are far from a radius which the user has given."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from optax_mup._engine import Fields
from optax_mup._spec import ParamSpec
from optax_mup._tables import some
from optax_mup._trees import is_readable

# As norm over bound. A Gaussian matrix at the spectral radius is at about half of it in RMS.
_ABOVE, _BELOW, _BELOW_IN_RMS = 1.2, 2 / 3, 1 / 3


def warn_if_far(
    name: str,
    specs: Sequence[ParamSpec],
    rows: Mapping[str, Fields],
    in_rms: Callable[[ParamSpec], bool],
    scales_up: Callable[[ParamSpec], bool],
) -> None:
    """Reads each row's `norm` and `bound` on the host, and does nothing if they are traced."""
    pairs = [(rows[spec.path]["norm"], rows[spec.path]["bound"]) for spec in specs]
    if not all(is_readable(x) for pair in pairs for x in pair):
        return
    above, below = {}, {}
    for spec, (norm, bound) in zip(specs, jax.device_get(pairs), strict=True):
        # A bound of 0 means that none is in force.
        ratio = np.divide(norm, bound, out=np.ones(np.shape(norm)), where=bound > 0)
        least = _BELOW_IN_RMS if in_rms(spec) else _BELOW
        if ratio.max() > _ABOVE:
            above[spec.path] = ratio.max()
        elif scales_up(spec) and ratio.min() < least:
            below[spec.path] = ratio.min()
    if not above and not below:
        return

    def listed(ratios: dict[str, float], largest_first: bool) -> str:
        paths = sorted(ratios, key=ratios.__getitem__, reverse=largest_first)
        return some([f"{path!r} {ratios[path]:.3g}x" for path in paths])

    lines = [f"The first step of `{name}` will move these far, at any learning rate:"]
    if above:
        lines.append(f"- Down to the bound, from a norm over bound of: {listed(above, True)}.")
    if below:
        lines.append(f"- Up to the bound, from a norm over bound of: {listed(below, False)}.")
    lines.append(
        "For a new model, draw the matrices with `mup.initialize` at the same radius. To keep them "
        "as they are, give no `radius`, or give single ones `mup.Rule(radius='initial')`."
    )
    warnings.warn("\n".join(lines), stacklevel=1)
