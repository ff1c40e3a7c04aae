"""The `dsv4-pools` command."""
