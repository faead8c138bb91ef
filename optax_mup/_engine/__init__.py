"""Runs a rule for one matrix over a tree: pieces, batches and devices. It knows no names."""
