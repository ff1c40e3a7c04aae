"""The two test models, weightless and real, and running servers under them."""
