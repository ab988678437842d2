"""Reverse-mode differentiation: a backward rule for each primitive, one family a file."""
