"""Safe pairing: the handshake, transfer ranks and completion, faults."""
