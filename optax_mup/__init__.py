"""Optax transformations that keep weights and updates at their muP spectral norm."""

from optax_mup._linalg.functions import mclip, msign
from optax_mup._migrate import pickles as _pickles  # noqa: F401
from optax_mup._migrate.upgrade import upgrade_state
from optax_mup._optimizers import adamw, fine_tune, hyperball, muon, muon_sphere, sso
from optax_mup._recipe import recipe, transfer
from optax_mup._rules.logit_ceiling import logit_ceiling
from optax_mup._rules.per_matrix import per_matrix
from optax_mup._rules.post_clip import spectral_post_clip
from optax_mup._rules.pre_decay import spectral_pre_decay
from optax_mup._rules.qk_clip import qk_clip
from optax_mup._rules.renormalize import renormalize
from optax_mup._rules.reparametrize import reparametrize
from optax_mup._rules.sphere import spectral_sphere_retract
from optax_mup._rules.steepest import scale_by_msign
from optax_mup._rules.whitening import scale_by_whitened_msign
from optax_mup._spec import Layout, ParamSpec, Rule, infer_layout, resolve
from optax_mup._tools.chain_check import check_chain
from optax_mup._tools.coord.check import coord_check
from optax_mup._tools.describe import describe
from optax_mup._tools.initialize import initialize
from optax_mup._tools.prepare import prepare
from optax_mup._tools.report import diagnostics, norm_report, scalar_diagnostics
from optax_mup._tools.state_shardings import state_shardings
from optax_mup._tools.sweep.grid import sweep

__version__ = "0.3.0"

__all__ = [
    "Layout",
    "ParamSpec",
    "Rule",
    "adamw",
    "check_chain",
    "coord_check",
    "describe",
    "diagnostics",
    "fine_tune",
    "hyperball",
    "infer_layout",
    "initialize",
    "logit_ceiling",
    "mclip",
    "msign",
    "muon",
    "muon_sphere",
    "norm_report",
    "per_matrix",
    "prepare",
    "qk_clip",
    "recipe",
    "renormalize",
    "reparametrize",
    "resolve",
    "scalar_diagnostics",
    "scale_by_msign",
    "scale_by_whitened_msign",
    "spectral_post_clip",
    "spectral_pre_decay",
    "spectral_sphere_retract",
    "sso",
    "state_shardings",
    "sweep",
    "transfer",
    "upgrade_state",
]
