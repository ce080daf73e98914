# `two_hosts.sh MPIEXEC COMMAND...`, in network and mount namespaces of its own: makes a second host, joins the two
# with a link, and runs a process in each. Prints how many bytes came in over the link.
set -eu
mpiexec=$1
shift

unshare --net --mount sleep 120 &
far=$!
launcher=$(mktemp)
trap 'kill $far; rm $launcher' EXIT
until [ "$(cat /proc/$far/comm)" = sleep ]; do sleep 0.01; done

ip link add wire type veth peer name wire netns $far
# MPI libraries look for interfaces in /sys, which shows those of whoever mounted it.
connect='mount -t sysfs sysfs /sys && ip link set lo up && ip address add $0/24 dev wire && ip link set wire up'
sh -c "$connect" 192.0.2.1
nsenter --target $far --net --mount sh -c "$connect" 192.0.2.2
# The kernel can take a second to mark an end as running, and UCX ignores it until then.
running='until grep -qx up /sys/class/net/wire/operstate; do sleep 0.01; done'
sh -c "$running"
nsenter --target $far --net --mount sh -c "$running"

# Stands in for ssh.
cat >"$launcher" <<END
#!/bin/sh
[ "\$1" = 192.0.2.2 ] && target=$far || target=$$
shift
exec nsenter --target \$target --net --mount sh -c "\$*"
END
chmod +x "$launcher"

"$mpiexec" -launcher rsh -launcher-exec "$launcher" -iface wire -hosts 192.0.2.1,192.0.2.2 -n 2 \
  -genv FI_PROVIDER tcp -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES wire "$@"
awk '/wire:/ { print "received", $2 }' /proc/net/dev
