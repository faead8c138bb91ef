"""Kept only so that pickled optimizer states of format 1 still load."""
