"""Text and token files as a corpus."""
