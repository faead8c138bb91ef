"""One training run: its model, its loop and its folder."""
