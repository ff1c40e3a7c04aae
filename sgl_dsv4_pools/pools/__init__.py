"""Subclasses of SGLang's V4 pools, their registration, and page allocation on decode."""
