"""Prefill's side: the handshake, the sender, and its overlap with the forward pass."""
