#!/busybox sh
# The first process of rdma.sh's guest. /settings holds PROJECT, PYTHON and BACKENDS.
. /settings
trap '/busybox poweroff -f' EXIT
set -e
while read -r module; do /busybox insmod "/$module"; done </modules

/busybox mkdir /host
share() { /busybox mount -t 9p -o "trans=virtio,msize=1048576,$1" "$2" "$3"; }
share ro,cache=loose machine /host
for mount in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
  /busybox mount -t "${mount%:*}" none "/host/${mount#*:}"
done
/busybox mkdir /host/dev/shm /host/run/logs
share rw logs /host/run/logs

inside() { /busybox chroot /host /usr/bin/env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"; }
inside ip link set lo up
inside ip link add verbs0 up type dummy
inside ip address add 192.0.2.1/24 dev verbs0
inside rdma link add rxe0 type rxe netdev verbs0

# The libibverbs in NIXL's wheel has no driver for this card.
inside HOME=/run TMPDIR=/run PYTHONPATH="$PROJECT:$PROJECT/tests" LD_PRELOAD=libibverbs.so.1 \
  prlimit --memlock=unlimited "$PYTHON" -u "$PROJECT/tests/rdma/verbs.py" /run/logs $BACKENDS
/busybox touch /host/run/logs/passed
