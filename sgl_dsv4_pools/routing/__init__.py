"""Choosing a data-parallel rank by a prompt's prefix."""
