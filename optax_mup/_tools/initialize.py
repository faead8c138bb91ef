"""Draws new weights at their muP size."""

import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._engine import Fields, Job, MatrixRule, run_jobs
from optax_mup._linalg import blocks, products
from optax_mup._rules import norms
from optax_mup._rules.flat import specs_at_init
from optax_mup._rules.reparametrize import TO_SPECTRAL_NORM, Params, check_radius
from optax_mup._spec import DEFAULT_RADIUS, LayoutLike, ParamSpec, as_layout
from optax_mup._tools import presets
from optax_mup._trees import flatten, replace_in_model

# In units. At a whole unit, a random embedding drowns what the first layers add to it.
_EMBEDDING_START = 0.25


def _blocks_to(weight: Array, bound: Array) -> Fields:
    return {"weight": bound * blocks.sign(weight)}


def _is_drawn(spec: ParamSpec) -> bool:
    # A gain with in axes is a depthwise convolution, whose window does need drawing.
    kept = spec.radius == "initial" or spec.reading.preset
    return spec.trained and bool(spec.in_axes) and not kept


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
    key: Array,
    params: Params,
    *,
    radius: ArrayLike = DEFAULT_RADIUS,
    head_radius: ArrayLike = 1.0,
    layout: LayoutLike = None,
) -> Params:
    """New parameters at muP size, with the same tree, dtypes and shardings.

    Hidden matrices are Gaussian, scaled to `radius` units. Each head column is a random direction
    of `head_radius` units, and each embedding row of a quarter, or of `radius` if that is less.
    Gains, biases, frozen leaves and those with `Rule(radius="initial")` keep their values. An NNX
    module gives a new module.

    Matrices of zeros and sine tables are kept, unless every matrix is constant. With a layout from
    `infer_layout`, a gain that holds a muP factor starts at that factor, and other values that the
    model's author set on purpose are kept too, such as a first layer of unusual size.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> params = mup.initialize(jax.random.key(0), {"w": jnp.zeros((16, 64))}, radius=3.0)
      >>> print(f"{jnp.linalg.norm(params['w'], 2):.3f}")  # 3 × sqrt(64 / 16)
      6.000
    """
    check_radius("initialize", radius)
    _checks.positive("head_radius", head_radius)
    flat = flatten(params)
    every = specs_at_init(flat, as_layout(layout))
    specs = list(filter(_is_drawn, every))
    old = {spec.path: flat.arrays[spec.path] for spec in specs}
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

    def resize(noise: dict[str, Array], radius: Array, head: Array) -> dict[str, Array]:
        jobs = []
        for spec in specs:
            size: Any = radius if spec.radius is None else spec.radius
            if not spec.hidden:
                size = jnp.minimum(size, _EMBEDDING_START if spec.role == "embedding" else head)
                size *= min(spec.reading.factor("targets"), 1.0)
            fields = {"weight": noise[spec.path], "bound": size * norms.unit(spec, rms=False)}
            rule = TO_SPECTRAL_NORM if spec.hidden else MatrixRule(_blocks_to)
            jobs.append(Job(rule, spec, fields))
        return {p: new["weight"].astype(old[p].dtype) for p, new in run_jobs(jobs).items()}

    # In two programs, so that `resize` finds the noise on the mesh, and no device holds all of it.
    placed = {path: _placement(x) for path, x in old.items()}
    noise = jax.jit(lambda key: {p: draw(key, p) for p in old}, out_shardings=placed)(key)
    new = jax.jit(resize, out_shardings=placed)(noise, radius, head_radius)
    scaled = [spec for spec in every if spec.path not in old and presets.is_scaled(spec)]
    given = {spec.path: flat.arrays[spec.path] for spec in specs + scaled}
    placed = {path: _placement(x) for path, x in given.items()}
    given = {path: x for path, x in given.items() if not isinstance(x, jax.ShapeDtypeStruct)}
    new = jax.jit(partial(presets.merge, specs, scaled), out_shardings=placed)(given, new)
    return replace_in_model(params, flat, new)
