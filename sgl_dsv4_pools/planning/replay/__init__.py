"""Recorded conversations, and the hits that a cache would give them."""
