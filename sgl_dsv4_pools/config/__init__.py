"""What the operator sets: our flags and their twins, features, releases, sizes as typed."""
