"""What we assume of SGLang: its names, their types, and what differs by release."""
