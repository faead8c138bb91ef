"""Puts weights at their muP size: once by `initialize`, or at every use by `reparametrize`."""

import zlib
from typing import Any, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine.job import SOLVER_PADDING, Fields, Job, MatrixRule
from optax_mup._engine.run import run_jobs
from optax_mup._spec.param import DEFAULT_RADIUS, Leaf
from optax_mup._spec.resolve import resolve, resolve_at_init
from optax_mup._spec.rules import LayoutLike, as_layout
from optax_mup._trees import flatten, replace_in_model
from optax_mup._linalg import blocks, products, top
from optax_mup._linalg.routes import Route
from optax_mup._rules import norms
from optax_mup._rules.renormalize import Norm

Params = TypeVar("Params")

# In units. At a whole unit, a random embedding drowns what the first layers add to it.
_EMBEDDING_START = 0.25


def _to_spectral_norm(route: Route, weight: Array, bound: Array) -> Fields:
    # The derivative of σ₁ is u₁v₁ᵀ, so the search for the vectors need not be differentiated.
    _, u, v = top.measure(route, lax.stop_gradient(weight))
    return {"weight": weight * products.divide(bound, jnp.sum(u * products.exact(weight, v)))}


_TO_SPECTRAL_NORM = MatrixRule(_to_spectral_norm, padding=SOLVER_PADDING)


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


def _placement(x: Any) -> Any:
    """The sharding that a user chose for an array or a shape, if any."""
    if _checks.is_traced(x) or not getattr(x, "committed", True):
        return None
    sharding = getattr(x, "sharding", None)
    # `eval_shape` gives an abstract mesh, which stands for the one that is set.
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        return None if jax.sharding.get_abstract_mesh().empty else sharding.spec
    return sharding


def initialize(
    key: Array, params: Params, *, radius: ArrayLike = DEFAULT_RADIUS, layout: LayoutLike = None
) -> Params:
    """New parameters at muP size, with the same tree, dtypes and shardings.

    Hidden matrices are Gaussian, scaled to `radius` units. Each head column is a random direction
    of one unit, and each embedding row of a quarter, or of `radius` if that is less. Gains, biases,
    frozen leaves and those with `Rule(radius="initial")` keep their values. An NNX module gives a
    new module.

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
    for path, x in flat.arrays.items():
        if path not in old and isinstance(x, jax.ShapeDtypeStruct):
            raise ValueError(
                f"`initialize` keeps the values of {path!r}, but was given only its shape. Pass "
                "the model's own parameters. To shard them from the start, make them and call "
                "`initialize` inside one `jax.jit`."
            )

    def draw(key: Array, path: str) -> Array:
        # Keyed by path, so that adding a layer leaves the draws of the others alone.
        own_key, x = jax.random.fold_in(key, zlib.crc32(path.encode())), old[path]
        noise = jax.random.normal(own_key, x.shape, products.working_dtype(x.dtype))
        # Inside a user's `jit`, this is what gives the noise the parameter's sharding.
        return noise + jnp.where(False, x, 0) if _checks.is_traced(x) else noise

    def resize(noise: dict[str, Array], radius: Array) -> dict[str, Array]:
        jobs = []
        for leaf in leaves:
            size: Any = radius if leaf.radius is None else leaf.radius
            if not leaf.hidden:
                size = jnp.minimum(size, _EMBEDDING_START if leaf.role == "embedding" else 1)
            fields = {"weight": noise[leaf.path], "bound": size * norms.unit(leaf, rms=False)}
            rule = _TO_SPECTRAL_NORM if leaf.hidden else MatrixRule(_blocks_to)
            jobs.append(Job(rule, leaf, fields))
        return {p: new["weight"].astype(old[p].dtype) for p, new in run_jobs(jobs).items()}

    # In two programs, so that `resize` finds the noise on the mesh, and no device holds all of it.
    placed = {path: _placement(x) for path, x in old.items()}
    noise = jax.jit(lambda key: {p: draw(key, p) for p in old}, out_shardings=placed)(key)
    return replace_in_model(params, flat, jax.jit(resize, out_shardings=placed)(noise, radius))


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
            hidden = MatrixRule(_to_rms, entrywise=True) if rms else _TO_SPECTRAL_NORM
            rule = hidden if leaf.hidden else MatrixRule(_blocks_within)
            bound = (radius if leaf.radius is None else leaf.radius) * norms.unit(leaf, rms)
            jobs.append(Job(rule, leaf, {"weight": flat.arrays[leaf.path], "bound": bound}))
    seen = {p: new["weight"].astype(flat.arrays[p].dtype) for p, new in run_jobs(jobs).items()}
    return replace_in_model(params, flat, seen)
