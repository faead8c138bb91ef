"""One file for each rule: its maths for one matrix, its state and its docstring."""
