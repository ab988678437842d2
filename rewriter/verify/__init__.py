"""Runs models and judges them. Nothing here changes a result."""
