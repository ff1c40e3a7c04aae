"""Decode's side: the handshake, its prefix cache, and retracted and failed requests."""
