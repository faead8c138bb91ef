"""One file for each rule. Read `flat.py` first, then `steepest.py`, which is the simplest rule."""
