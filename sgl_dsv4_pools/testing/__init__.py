"""The two judges, weightless and real, and running servers under them."""
