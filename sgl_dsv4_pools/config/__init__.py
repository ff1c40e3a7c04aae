"""What the operator sets: our flags and variables, features, releases, sizes as typed."""
