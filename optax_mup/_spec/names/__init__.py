"""Guesses a layout's table from names, sibling leaves, layer types and a second width."""
