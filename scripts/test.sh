#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests.
# --quick leaves out those of servers and connectors. Any other arguments go to pytest.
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
# Each worker has a network of its own, and runs whole files, whose tests share servers. Tests of
# faults mostly wait for timers, so three workers fit two cores. In the folders' order, the long
# files do not come last.
in_parallel=(-p xdist -n 3 --dist loadfile --no-loadscope-reorder)
case "$*" in
"") exec pytest "${in_parallel[@]}" ;;
--quick) exec pytest "${in_parallel[@]}" -m "not slow and not servers and not connectors" ;;
*) exec pytest "$@" ;;
esac
