#!/usr/bin/env bash
# Sets up .venv and runs a real prefill/decode pair. Arguments go to `dsv4-pools pair`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/dsv4-pools" pair --backend mooncake --layers 12 "$@"
