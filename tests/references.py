"""Float64 references written from the equations, and matrices with chosen spectra.

Nothing here calls the library.
"""

import numpy as np


def f64(x):
    return np.asarray(x).astype(np.float64)


def spectrum(x):
    return np.linalg.svd(f64(x), compute_uv=False)


def norm(x):
    return spectrum(x)[..., 0]


def rms(x, axis=None):
    return np.sqrt(np.mean(f64(x) ** 2, axis=axis))


def unit(w):
    return np.sqrt(w.shape[-1] / w.shape[-2])


def msign(x):
    u, sigma, vt = np.linalg.svd(f64(x), full_matrices=False)
    return (u * (sigma > 1e-12 * sigma[0])) @ vt


def mclip(w, tau, k=None):
    u, sigma, vt = np.linalg.svd(f64(w), full_matrices=False)
    sigma[:k] = np.minimum(sigma[:k], tau)
    return (u * sigma) @ vt


def top_vectors(w):
    u, _, vt = np.linalg.svd(f64(w), full_matrices=False)
    return u[:, 0], vt[0]


def tangent_direction(momentum, u, v):
    """`msign(M + λuvᵀ)` at the root of `h`, and λ for `M` at Frobenius norm 1."""
    m, theta = f64(momentum) / np.linalg.norm(f64(momentum)), np.outer(f64(u), f64(v))
    low, high = -100.0, 100.0
    for _ in range(50):
        middle = (low + high) / 2
        direction = msign(m + middle * theta)
        low, high = (middle, high) if np.sum(theta * direction) < 0 else (low, middle)
    return direction, middle


def descent(gradient, direction):
    """⟨G, Φ⟩ / (‖G‖_* ‖Φ‖₂), which is 1 for the steepest direction."""
    return np.sum(f64(gradient) * f64(direction)) / (spectrum(gradient).sum() * norm(direction))


def distance(x, expected):
    return np.linalg.norm(f64(x) - expected) / np.linalg.norm(expected)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def with_spectrum(shape, sigma, seed=0):
    rng = np.random.default_rng([seed, 1])
    u, v = (np.linalg.qr(rng.standard_normal((side, len(sigma))))[0] for side in shape)
    return ((u * sigma) @ v.T).astype(np.float32)


def spectra(n):
    """Spectra of length `n` that start at 1, by name."""
    i = np.arange(n)
    return {
        "flat": np.ones(n),
        "linear": np.linspace(1, 0.01, n),
        "crowded": 1 - 0.02 * i / n,
        "crowded_top": np.where(i < n // 4, 1 - 1e-4 * i, np.linspace(1, 0.1, n)),
        "tied": np.where(i < 3, 1, np.linspace(0.9, 0.1, n)),
        "gapped": np.where(i < 1, 1, np.linspace(0.5, 0.1, n)),
        "ill_conditioned": np.logspace(0, -7, n),
        "spiked": np.where(i < 1, 1, 1e-3),
        "rank_one": np.where(i < 1, 1.0, 0),
        "half_rank": np.where(i < n // 2, 1.0, 0),
    }


def family(shape, seed=0):
    """One matrix of each spectrum, stacked."""
    return np.stack([with_spectrum(shape, sigma, seed) for sigma in spectra(min(shape)).values()])


def role_norm(path, x):
    """A parameter of the trainer's model, in its role's norm over `s`."""
    x = f64(x)
    if path.endswith("embedding"):
        return rms(x, axis=1).max()
    if path.startswith("head"):
        return len(x) * rms(x, axis=0).max()
    if path.endswith("scale"):
        return np.abs(x).max()
    x = as_matrix(path, x)
    return norm(x) / unit(x)


def as_matrix(path, x):
    return x.reshape(-1, x.shape[-1]) if "/out/" in path else x.reshape(len(x), -1)
