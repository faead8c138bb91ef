"""Puts weights at their muP size: once by `initialize`, or at every use by `reparametrize`."""

import zlib
from typing import Any, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._layout.batching import Job, run_jobs
from optax_mup._layout.kernels import Kernel
from optax_mup._layout.leaf import DEFAULT_RADIUS, Leaf
from optax_mup._layout.pieces import Fields
from optax_mup._layout.resolve import resolve, resolve_at_init
from optax_mup._layout.rules import LayoutLike, as_layout
from optax_mup._layout.trees import flatten, replace_in_model
from optax_mup._linalg import blocks, products, top
from optax_mup._transforms import norms
from optax_mup._transforms.renormalize import Norm

Params = TypeVar("Params")


def _to_spectral_norm(weight: Array, bound: Array) -> Fields:
    # The derivative of σ₁ is u₁v₁ᵀ, so the search for the vectors need not be differentiated.
    _, u, v = top.measure(lax.stop_gradient(weight))
    return {"weight": weight * products.divide(bound, jnp.sum(u * products.exact(weight, v)))}


def _to_rms(weight: Array, bound: Array) -> Fields:
    return {"weight": weight * products.divide(bound, blocks.rms(weight))}


def _blocks_to(weight: Array, bound: Array) -> Fields:
    return {"weight": bound * blocks.sign(weight)}


def _blocks_within(weight: Array, bound: Array) -> Fields:
    return {"weight": weight * (bound / jnp.maximum(products.length(weight, axis=1), bound))}


def _check_radius(name: str, radius: Any) -> None:
    if isinstance(radius, str):
        raise ValueError(
            f"`{name}` needs a number for `radius`, got {radius!r}. Pretrained weights keep their "
            f"norms with `radius='initial'` on the optimizer, and need no `{name}`."
        )
    _checks.positive("radius", radius)


def _is_drawn(leaf: Leaf) -> bool:
    # A gain with in axes is a depthwise convolution, whose window does need drawing.
    return leaf.trained and bool(leaf.in_axes) and leaf.radius != "initial"


def initialize(
    key: Array, params: Params, *, radius: ArrayLike = DEFAULT_RADIUS, layout: LayoutLike = None
) -> Params:
    """New parameters at muP size, with the same tree, dtypes and shardings.

    Hidden matrices are Gaussian, scaled to `radius` units. Each embedding row and head column is a
    random direction of one unit, or of `radius` if that is less. Gains, biases, frozen leaves and
    those with `Rule(radius="initial")` keep their values. An NNX module gives a new module.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"w": jnp.zeros((16, 64))}, radius=3.0)
      >>> print(f"{jnp.linalg.norm(params['w'], 2):.3f}")  # 3 × sqrt(64 / 16)
      6.000
    """
    _check_radius("initialize", radius)
    flat = flatten(params)
    leaves = list(filter(_is_drawn, resolve_at_init(flat, as_layout(layout))))
    old = {leaf.path: flat.arrays[leaf.path] for leaf in leaves}

    def draw(key: Array, radius: Array) -> dict[str, Array]:
        jobs = []
        for leaf in leaves:
            # Keyed by path, so that adding a layer leaves the draws of the others alone.
            own_key = jax.random.fold_in(key, zlib.crc32(leaf.path.encode()))
            noise = jax.random.normal(
                own_key, leaf.shape, products.working_dtype(old[leaf.path].dtype)
            )
            size = radius if leaf.radius is None else leaf.radius
            size = size if leaf.hidden else jnp.minimum(size, 1)
            fields = {"weight": noise, "bound": size * norms.unit(leaf, rms=False)}
            jobs.append(Job(Kernel(_to_spectral_norm if leaf.hidden else _blocks_to), leaf, fields))
        return {p: new["weight"].astype(old[p].dtype) for p, new in run_jobs(jobs).items()}

    placed = {
        path: x.sharding if not _checks.is_traced(x) and getattr(x, "committed", False) else None
        for path, x in old.items()
    }
    return replace_in_model(params, flat, jax.jit(draw, out_shardings=placed)(key, radius))


def reparametrize(
    params: Params,
    radius: ArrayLike = DEFAULT_RADIUS,
    *,
    norm: Norm = "spectral",
    layout: LayoutLike = None,
) -> Params:
    """The parameters that the model should see: hidden matrices rescaled to `radius` units.

    Call it inside the loss, since gradients flow through the norm, and again for inference. Other
    roles are clipped in their own norms. It keeps no state, so each call searches for the top
    singular vectors afresh, at about the cost of a Muon step.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> seen = mup.reparametrize({"w": jnp.diag(jnp.array([8.0, 2.0]))}, 2.0)
      >>> print(jnp.diag(seen["w"]).round(2))
      [2.  0.5]
    """
    _check_radius("reparametrize", radius)
    _checks.choice("norm", norm, get_args(Norm))
    flat, jobs = flatten(params), []
    for leaf in resolve(flat, as_layout(layout)):
        if leaf.bounded and leaf.radius != "initial":
            rms = norm == "rms" and leaf.hidden
            kernel = _to_rms if rms else _to_spectral_norm if leaf.hidden else _blocks_within
            bound = (radius if leaf.radius is None else leaf.radius) * norms.unit(leaf, rms)
            jobs.append(
                Job(
                    Kernel(kernel, entrywise=rms),
                    leaf,
                    {"weight": flat.arrays[leaf.path], "bound": bound},
                )
            )
    seen = {p: new["weight"].astype(flat.arrays[p].dtype) for p, new in run_jobs(jobs).items()}
    return replace_in_model(params, flat, seen)
