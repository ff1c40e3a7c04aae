#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
unset PYTHONDONTWRITEBYTECODE
export PATH=$PWD/.venv/bin:$PATH

pip install --quiet --no-warn-conflicts -r scripts/requirements-dev.txt
# Tests of an older release put its folder first on PYTHONPATH.
for release in 0.5.21 0.5.22 0.5.23; do
  [[ -d .venv/releases/$release/sglang-$release.dist-info ]] ||
    pip install --quiet --no-deps --target ".venv/releases/$release" "sglang==$release"
done
pip install --quiet --no-deps ai-dynamo{,-runtime}==1.6.1 sglang-router==0.3.2
if ! command -v promtool >/dev/null && ((EUID == 0)) && command -v apt-get >/dev/null; then
  # Unpacked, as installing the package would also start a server.
  apt-get update -qq && (cd .venv && apt-get download -qq prometheus)
  dpkg-deb --fsys-tarfile .venv/prometheus_*.deb | tar -xC .venv --strip-components=2 ./usr/bin/promtool
fi

ruff check .
ruff format --check .
mypy
lint-imports
(($# == 0)) || exec pytest "$@"
# Tests of servers and connectors have deadlines, so only the others share the cores.
pytest -p xdist -n 2 --dist loadfile -m "not slow and not servers and not connectors"
pytest -m "not slow and (servers or connectors)"
