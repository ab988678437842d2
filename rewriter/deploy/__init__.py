"""Fits a model to its application: DLA's own inputs and outputs, and float16 graphs."""
