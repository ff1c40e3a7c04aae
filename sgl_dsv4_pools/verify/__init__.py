"""Digests of cached bytes: canaries, the running checksum, and the client that compares them."""
