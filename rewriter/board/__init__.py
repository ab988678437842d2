"""The way to the board: DLA's own inputs and outputs, FP16, INT8, and reading a real build."""
