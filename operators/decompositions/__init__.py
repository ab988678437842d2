"""Decompositions for DLA: ordinary maths at any rank, one family a file."""
