#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE
export PATH=$PWD/.venv/bin:$PATH

pip install --quiet --no-warn-conflicts -r scripts/requirements-dev.txt
# Tests of an older release put its folder first on PYTHONPATH.
for release in 0.5.21 0.5.23; do
  [[ -d .venv/releases/$release/sglang-$release.dist-info ]] ||
    pip install --quiet --no-deps --target ".venv/releases/$release" "sglang==$release"
done
[[ -d .venv/releases/dynamo/ai_dynamo-1.6.1.dist-info ]] ||
  pip install --quiet --no-deps --target .venv/releases/dynamo ai-dynamo{,-runtime}==1.6.1

ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
