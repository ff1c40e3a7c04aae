"""What two servers tell each other, and the rules that check it."""
