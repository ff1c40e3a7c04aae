"""Follows a shell script's variables and branches to its launches. No program in it is run."""
