"""`--dsv4-pools-shard-kv`: a server whose attention-TP ranks each hold some c4 pages."""
