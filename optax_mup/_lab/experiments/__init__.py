"""Commands that make many runs and set them side by side."""
