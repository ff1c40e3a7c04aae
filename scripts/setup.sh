#!/usr/bin/env bash
# Makes .venv with SGLang, NIXL and Mooncake for a Linux machine with no GPU. Quick once done.
# PYTHON names the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # or SGLang is recompiled at every start
python=${PYTHON:-python3}

if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  echo "Python 3.10 or newer is needed. Set PYTHON to one." >&2
  exit 1
fi

missing=()
for need in libibverbs.so.1:libibverbs1 libcurl.so.4:libcurl4 libnuma.so.1:libnuma1; do
  "$python" -c "import ctypes; ctypes.CDLL('${need%:*}')" 2>/dev/null || missing+=("${need#*:}")
done
"$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
if ((${#missing[@]})); then
  if ((EUID == 0)) && command -v apt-get >/dev/null; then
    echo "Installing ${missing[*]}" >&2
    apt-get update -qq >&2
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >&2
  else
    echo "System packages are missing. On Debian or Ubuntu, run:" >&2
    echo "  sudo apt-get install ${missing[*]}" >&2
    echo "On Fedora or RHEL: sudo dnf install libibverbs libcurl numactl-libs" >&2
    exit 1
  fi
fi

wanted=$({ pwd; cat scripts/setup.sh scripts/requirements{,-no-deps}.txt pyproject.toml; } | cksum)
[[ $(cat .venv/installed 2>/dev/null) == "$wanted" ]] && exit 0

echo "Installing SGLang and this package into .venv; this takes a few minutes" >&2
"$python" -m venv .venv
install() { .venv/bin/python -m pip install --quiet "$@" >&2; }
install --no-warn-conflicts torch==2.13.0 # first, so that nothing else chooses a torch
install --no-warn-conflicts -r scripts/requirements.txt
install --no-deps -r scripts/requirements-no-deps.txt
install --no-deps --editable .
echo "$wanted" >.venv/installed
