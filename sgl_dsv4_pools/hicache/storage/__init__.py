"""Storage backends behind the host tier, and whose pages a server may read there."""
