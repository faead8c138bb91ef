"""The library's promises of accuracy, measured by NumPy in float64 on any route and device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mup as mup

ROUTES = ("float16", "bfloat16", "float32")
_SHAPE, _RADIUS = (160, 384), 2.0
_LAYOUT = {"*": mup.Rule("hidden", in_axes=0, out_axes=1)}
_UNIT = (_SHAPE[1] / _SHAPE[0]) ** 0.5


class Result(NamedTuple):
    """It passes if `worst` is at most `limit`."""

    what: str
    worst: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.worst <= self.limit


def _spectrum(x: Any) -> np.ndarray:
    x = np.asarray(x, np.float64)
    return np.linalg.svd(x, compute_uv=False) if np.isfinite(x).all() else np.full(1, np.nan)


def _with_spectrum(shape: tuple[int, int], sigma: Any, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((n, min(shape))))[0] for n in shape)
    return (u * sigma @ v.T).astype(np.float32)


def signs(route: str) -> Iterator[Result]:
    """On flat, steep, ill-conditioned and low-rank spectra, and on equal entries."""
    norms, lost = [], []
    for shape in ((256, 1024), (384, 384)):
        place = np.arange(1, min(shape) + 1)
        spectra = [place**0, 1 / place, np.logspace(0, -6, len(place)), place <= 2]
        x = np.stack([*(_with_spectrum(shape, s) for s in spectra), np.ones(shape, np.float32)])
        for matrix, sign in zip(x, np.asarray(mup.msign(x, ns_dtype=route)), strict=True):
            norms.append(_spectrum(sign)[0])
            lost.append(1 - np.vdot(np.float64(matrix), sign) / _spectrum(matrix).sum())
    yield Result("msign: norm", np.max(norms), 1.02)
    yield Result("msign: descent lost", np.max(lost), 0.03)


def _ratios(tx: optax.GradientTransformation, changed: bool) -> np.ndarray:
    """Norm over bound at each step. The gradient pushes outwards. The weights may be changed."""

    @jax.jit
    def step(w: Any, state: Any, noise: Any) -> tuple[Any, Any]:
        updates, state = tx.update(noise - w, state, w)
        return w + updates, state

    w = _with_spectrum(
        _SHAPE, np.linspace(0.3, 1, min(_SHAPE)) * _UNIT * (1 if changed else _RADIUS)
    )
    state, ratios, rng = jax.jit(tx.init)(w), [], np.random.default_rng(1)
    for i in range(120):
        if changed and i in (10, 90):
            w = w + _with_spectrum(_SHAPE, 3.0 * _UNIT * (np.arange(min(_SHAPE)) < 2), seed=i)
        w, state = step(w, state, 0.05 * rng.standard_normal(_SHAPE, np.float32))
        ratios.append(_spectrum(w)[0] / (_RADIUS * _UNIT))
    return np.array(ratios)


def _idle_then_sudden(count: Any) -> Any:
    return jnp.select([count < 30, count == 30], [1e-4, 5.0], 0.05)


def recipe_bound(route: str) -> Iterator[Result]:
    tx = mup.recipe(
        120, learning_rate=_idle_then_sudden, radius=_RADIUS, ns_dtype=route, layout=_LAYOUT
    )
    yield Result("recipe: norm / bound", _ratios(tx, changed=True).max(), 1.005)


def post_clip_bound(route: str) -> Iterator[Result]:
    tx = mup.muon(_idle_then_sudden, constraint="post_clip", ns_dtype=route, layout=_LAYOUT)
    yield Result("post clip: norm / bound", _ratios(tx, changed=True).max(), 1.005)


def pre_decay_bound(route: str) -> Iterator[Result]:
    tx = mup.muon(0.05, constraint="pre_decay", ns_dtype=route, layout=_LAYOUT)
    yield Result("pre decay: norm / bound", _ratios(tx, changed=False).max(), 1.02)


def sphere(route: str) -> Iterator[Result]:
    ratios = _ratios(mup.sso(0.05, ns_dtype=route, layout=_LAYOUT), changed=False)
    yield Result("sso: distance from the sphere", np.abs(ratios - 1).max(), 0.01)


def low_rank_inputs(route: str) -> Iterator[Result]:
    """Regression towards twice an orthogonal matrix, from a loss of about 4."""
    tx, target = mup.recipe(500, ns_dtype=route, layout=_LAYOUT), _with_spectrum((64, 64), 2.0)

    @jax.jit
    def trained(w: Any, x: Any) -> Any:
        def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
            w, state = carry
            with jax.default_matmul_precision("highest"):
                grad = jax.grad(lambda w: jnp.mean((x @ (w - target)) ** 2))(w)
            updates, state = tx.update(grad, state, w)
            return (w + updates, state), None

        return jax.lax.scan(step, (w, tx.init(w)), length=500)[0][0]

    losses = []
    for rank in (2, 8, 64):
        x = _with_spectrum((256, 64), (np.arange(64) < rank) * 128 / rank**0.5, seed=rank)
        w = np.asarray(trained(_with_spectrum((64, 64), 1.0, seed=1), x), np.float64)
        losses.append(np.mean((x @ (w - target)) ** 2))
    yield Result("recipe: loss on inputs of low rank", np.max(losses), 1e-4)


CHECKS: list[Callable[[str], Iterator[Result]]] = [
    *(signs, recipe_bound, low_rank_inputs, post_clip_bound, pre_decay_bound, sphere)
]
