#!/usr/bin/env bash
# Runs tests/rdma/verbs.py in an emulated guest that has a software RDMA card and no network.
# Arguments choose among mooncake, nixl and nixl-unthreaded (default: all).
# Needs Debian, and these of its packages:
# qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers
set -euo pipefail
cd "$(dirname "$0")/.."
project=$PWD work=$PWD/build/rdma
for program in qemu-system-x86_64 busybox cpio modprobe rdma apt-get; do
  command -v $program >/dev/null ||
    { echo "$program is missing. The head of $0 lists what to install." >&2 && exit 2; }
done
[[ -v RDMA_PYTHON ]] || scripts/setup.sh
mkdir -p "$work" && cd "$work"

if [[ ! -e debian/boot ]]; then # this machine's own kernel may lack Soft-RoCE
  apt-get download -qq "$(apt-cache show linux-image-amd64 | grep -om1 'linux-image-[0-9][^ ]*')"
  dpkg-deb --extract linux-image-*.deb debian
  depmod --basedir debian "$(ls debian/lib/modules)"
fi

rm -rf start logs && mkdir start logs
cp "$(command -v busybox)" start/
install "$project/scripts/rdma-init.sh" start/init
printf 'PROJECT=%q PYTHON=%q BACKENDS="%s"\n' \
  "$project" "${RDMA_PYTHON:-$project/.venv/bin/python}" "${*:-mooncake nixl nixl-unthreaded}" >start/settings
modprobe --dirname debian --set-version "$(ls debian/lib/modules)" --show-depends --all \
  crc32_generic rdma_rxe dummy virtio_pci 9pnet_virtio 9p |
  while read -r action file _; do
    if [[ $action == insmod && ! -e start/${file##*/} ]]; then
      cp "$file" start/ && echo "${file##*/}" >>start/modules
    fi
  done
ls start | cpio --create --format=newc --quiet --directory=start >start.cpio

qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot -cpu max -smp 2 -m 6G \
  -kernel debian/boot/vmlinuz-* -initrd start.cpio \
  -append "console=ttyS0 loglevel=3 panic=-1 mitigations=off" \
  -virtfs local,mount_tag=machine,path=/,readonly=on,security_model=none,multidevs=remap \
  -virtfs local,mount_tag=logs,path=logs,security_model=none </dev/null
[[ -e logs/passed ]] || { echo "FAILED. The logs are in $work/logs" >&2 && exit 1; }
echo "OK: every byte arrived over verbs, and a cut link left no late write."
