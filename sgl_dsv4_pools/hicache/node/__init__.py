"""A node's host tiers: each rank reads the others', and a tier may outlive its server."""
