"""Runs a rule for one matrix over a tree: pieces, batches and devices. It knows no names."""

from optax_mup._engine.group import unstack
from optax_mup._engine.job import SOLVER_PADDING, WHITENER, Fields, Job, MatrixRule
from optax_mup._engine.pieces import (
    adam_factors,
    layer_factors,
    per_piece,
    piece_index,
    spread,
    step_lengths,
)
from optax_mup._engine.run import run_jobs
from optax_mup._engine.sharding import kept_in_place, state_spec
