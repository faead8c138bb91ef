"""Infers roles and axes from names, sibling leaves, layer types and a second width."""
