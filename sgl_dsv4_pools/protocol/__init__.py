"""What two servers tell each other, and the rules that judge it."""
