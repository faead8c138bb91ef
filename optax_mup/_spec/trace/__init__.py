"""Reads what each parameter is from the jaxpr of the forward pass."""
