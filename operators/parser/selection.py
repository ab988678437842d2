"""Operators that pick elements by their values."""

LARGEST_K = 3840
