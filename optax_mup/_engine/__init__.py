"""Runs a function of one matrix on every matrix of a tree. Start with `job.py` and `run.py`."""

from optax_mup._engine.factors import (
    adam_factors,
    along,
    layer_factors,
    per_piece,
    piece_index,
    spread,
    step_factors,
    step_lengths,
)
from optax_mup._engine.job import SOLVER_PADDING, VECTORS, WHITENER, Fields, Job, MatrixRule
from optax_mup._engine.run import run_jobs
from optax_mup._engine.sharding import kept_in_place, state_spec
