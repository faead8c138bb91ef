"""Everything that knows the run folders of earlier releases. It reads and writes no files."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# What a run that does not name a key was trained with. It may be older than the key, and a value of
# None is never stored. When the trainer gains a key, add the value that acts as if it did not
# exist. Never change a value here, whatever becomes of the trainer's default.
UNNAMED_SETTINGS: dict[str, Any] = {
    **{"data": None, "tokens": None, "vocabulary": None, "sampling": "random", "seed": 0},
    **{"steps": 600, "batch_size": 16, "context": 64, "compute_dtype": "float32"},
    **{"width": 128, "layers": 2, "head_size": 32, "experts": 0, "scan_layers": False},
    **{"rule": "sso", "learning_rate": 0.05, "warmup": 0.05, "cooldown": 0.5},
    **{"radius": 2.0, "final_radius": None, "weight_decay": None, "layer_multipliers": None},
    **{"momentum": 0.9, "initial_momentum": None, "final_momentum": None},
    **{"split_heads": False, "others": "adam", "solver": "subspace", "variant": "mup"},
    **{"method": "matmul", "k": 1, "norm": "spectral", "ns_dtype": "auto"},
    **{"max_logit": 0.0, "extends": None},
    **{f"{role}_lr_multiplier": None for role in ("embedding", "head", "gain")},
    **{f"{role}_decay_multiplier": None for role in ("embedding", "head", "gain")},
}
# Keys whose default has changed. An experiment that does not name one keeps the value of its runs.
KEPT_BY_EXPERIMENTS = ("sampling",)
# The recipe's defaults that changed when it gained a ceiling, and which such an experiment keeps.
_RECIPES_OWN = ("max_logit", "weight_decay", "learning_rate")
# The rules that were an `optax.chain` of `mup.muon` and up to two constraints.
_ONCE_CHAINED = ("muon", "reparametrize", "post_clip", "pre_decay")
_LARGEST_PLAUSIBLE = 1e20


def settings(run: Mapping[str, Any], read_config: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Every setting that a run began with, given the contents of its `run.json`.

    The earliest runs have their settings only in `config.toml`, which `read_config` gives.
    """
    return UNNAMED_SETTINGS | (run.get("settings") or read_config())


def recipes_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What further runs need in order to compare with this one, if it is an earlier recipe's."""
    earlier = settings.get("rule") == "recipe" and not settings["max_logit"]
    return {key: settings[key] for key in _RECIPES_OWN} if earlier else {}


@jax.jit
def plausible(arrays: Any) -> Any:
    """Whether each array looks undamaged, for early checkpoints, which have no checksums.

    Damaged bytes most often read as NaN or as huge numbers.
    """
    return jax.tree.map(lambda x: jnp.all(jnp.abs(x) < _LARGEST_PLAUSIBLE), arrays)


def _current_paths(rule: str, saved: Mapping[str, Any]) -> dict[str, str]:
    """Today's path for each path of a saved optimizer state."""
    if rule not in _ONCE_CHAINED or not any(path.startswith("0/0/") for path in saved):
        return {path: path for path in saved}
    # `mup.muon` holds its constraints itself, after four parts of its own.
    places = {"0/": "", "1/": "4/", "2/": "5/"}
    return {path: places[path[:2]] + path[2:] for path in saved}


def state_by_current_paths(rule: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of a saved optimizer state, as `mup.upgrade_state` takes them."""
    arrays = {new: saved[old] for old, new in _current_paths(rule, saved).items()}
    if rule == "pre_decay" and "5/count" not in arrays:
        # With `others = "steepest"` nothing is clipped, and the chain had no clip to count steps.
        arrays["5/count"] = arrays["4/count"].copy()
    return arrays


def state_targets(
    rule: str, saved: Mapping[str, Any], current: Mapping[str, Any], mesh: Mesh
) -> dict[str, Any]:
    """The shape and sharding in which to restore each array of a saved optimizer state, by path.

    An array that the `current` state has too takes its sharding. One that only an earlier release
    had, such as a whole whitener, is split over all devices, so that none has to hold it alone.
    """

    def split(x: Any) -> jax.ShapeDtypeStruct:
        divides = len(x.shape) > 1 and x.shape[-1] % mesh.size == 0
        axes = [*[None] * (len(x.shape) - 1), mesh.axis_names] if divides else []
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    paths = _current_paths(rule, saved).items()
    return {old: current[new] if new in current else split(saved[old]) for old, new in paths}
