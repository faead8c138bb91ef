"""The links of a chain: Optax state and schedules around the matrix routines."""
