#!/bin/sh
# Moves running jobs out of tidecell.service's own cgroup, where they keep systemd from starting it.
# They are there only if the unit had no TIDECELL_CGROUP. Run it as root, with the unit stopped.
set -eu

state=${1:-/var/lib/tidecell/state}
old=/sys/fs/cgroup/system.slice/tidecell.service
new=/sys/fs/cgroup/tidecell.slice/tidecell-work.service
[ -e $old/cgroup.subtree_control ] || exit 0
if systemctl --quiet is-active tidecell; then
    echo "stop the server first: systemctl stop tidecell" >&2
    exit 1
fi

# A process may fork or exit meanwhile.
move() {
    mkdir -p "$2"
    while pids=$(cat "$1/cgroup.procs" 2>/dev/null) && [ -n "$pids" ]; do
        for pid in $pids; do
            echo "$pid" > "$2/cgroup.procs" || [ ! -e "/proc/$pid" ]
        done
    done
}

# This makes the unit as the ExecStartPre of tidecell.service does.
systemctl --quiet is-active tidecell-work.service || systemd-run \
    --unit=tidecell-work.service --description="Tidecell jobs and services" --collect \
    --slice=tidecell.slice --service-type=exec -p Delegate=yes -p RefuseManualStop=yes \
    -p KillMode=process -p OOMPolicy=continue -p TasksMax=infinity sleep infinity
move $new $new/tidecell-holder
echo +cpu +memory > $new/cgroup.subtree_control

for leaf in $old/tidecell-*/*/; do
    [ -d "$leaf" ] || continue
    copy=$new${leaf#"$old"}
    mkdir -p "$copy"
    echo +cpu +memory > "$copy/../cgroup.subtree_control"
    for file in cpu.weight memory.max memory.oom.group; do
        cat "$leaf/$file" > "$copy/$file" || true
    done
    move "$leaf" "$copy"
done
find "$state/running" -name confinement -exec sed -i "s|$old/|$new/|g" {} +
move $old/tidecell-server $new/tidecell-holder
find $old -depth -type d -delete 2>/dev/null || [ ! -e $old ]
