#!/usr/bin/env bash
# Runs 5,000 requests through real servers, with seeded aborts, freezes, slow links, weight
# updates, and kills during outages. As many more go to random DP ranks of a server that is restarted.
# SOAK_REQUESTS, SOAK_SEED, SOAK_KILLS, SOAK_BACKEND, SOAK_MAPPED=0 and SOAK_DECODE_CACHE=0 change it.
set -euo pipefail
export SOAK_REQUESTS=${SOAK_REQUESTS:-5000}
exec "$(dirname "$0")/test.sh" tests/servers/test_soak.py tests/servers/test_node_tier.py --capture=no
