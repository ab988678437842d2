"""Judges two runs. It shares constants with the rewrites, and none of their logic."""
