"""Bounded scoring and top-k for the c4 indexer."""
