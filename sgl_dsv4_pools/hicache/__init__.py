"""The HiCache tier: its pools, the shared host copy, backup and load."""
