"""Lowerings: operators that know that DLA wants (N, C, H, W)."""
