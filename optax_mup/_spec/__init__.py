"""From a tree of parameters to batches of matrices and back."""
