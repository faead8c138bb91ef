"""Opens the optimizer states of earlier releases. Nothing else knows their formats."""

from optax_mup._migrate.upgrade import upgrade_state
