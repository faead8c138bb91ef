"""The coordinate check: how activations and their changes depend on the width and the depth."""
