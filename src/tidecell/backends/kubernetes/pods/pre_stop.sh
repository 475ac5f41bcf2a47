# The preStop hook of a replica's container. A kubelet signals only the first process, and kills the
# others when that exits, so a program behind a shell or a launcher could never save.
#
# This follows `node/termination.py`, for images that have nothing but /bin/sh. Programs, which are
# the processes that handle SIGTERM, are told first, while their helpers live and the shells above
# them are suspended. Shells with a trap come next. The kubelet's own signal then ends the rest.
#
# $1 is a NAME=VALUE that is in the environment of this container's processes and of no others.

# Sets name, state, parent, handles (SIGTERM) and background, or fails if the process has gone.
inspect() {
  read -r line <"/proc/$1/stat" || return
  name=${line#*\(}; name=${name%\)*}
  set -- ${line##*\)}
  # A shell's `&` leaves SIGQUIT ignored.
  state=$1 parent=$2 handles=$(((${30} | ${32}) >> 14 & 1)) background=$((${31} >> 2 & 1))
  # A shell with a terminal and job control is interactive, and no SIGTERM would ever end it.
  job_control=$(($5 != 0 && (${31} | ${32}) >> 19 & 1))
}

has_variable() {
  while read -r line || [ "$line" ]; do
    case $line in *"$2"*) return 0 ;; esac
    line=
  done <"/proc/$1/environ"
  false
}

is_shell() {
  for each in sh bash dash ash zsh ksh; do
    [ "$name" = $each ] || [ "/proc/$1/exe" -ef /bin/$each ] && return
  done
  false
}

# These handle SIGTERM only to die cleanly.
only_tidies_up() {
  [ "$name" = pt_data_worker ] || [ "$name" = sort ]
}

# These pass a signal on to whole process groups, and so to their programs' helpers.
is_launcher() {
  case $name in timeout | tini | dumb-init) return 0 ;; esac
  eval "children=\$children_$1"
  for each in TORCHELASTIC_RUN_ID= OMPI_COMM_WORLD_RANK= PMI_RANK= CROSS_RANK=; do
    [ "$children" ] && has_variable "$1" $each && continue
    for child in $children; do has_variable "$child" $each && return; done
  done
  false
}

# `tidecell.stop_requested` handles signal 63, so that its callers can be told from helpers.
asks_to_be_told() {
  while read -r key mask; do
    case $key$mask in SigCgt:[4-7c-f]*) return 0 ;; esac
  done <"/proc/$1/status"
  false
}

# Calls the function $1 with each child of the process $2.
descend() {
  eval "for child in \$children_$2; do $1 \$child; done"
}

find_roots() {
  if [ "$1" = $$ ]; then
    return
  elif [ "/proc/$1/ns/mnt" -ef /proc/$$/ns/mnt ] && has_variable "$1" "$variable"; then
    roots="$roots $1"
  else
    descend find_roots "$1"
  fi
}

find_programs() {
  inspect "$1" || return
  if is_shell "$1"; then
    set -- "$1" $((handles && !job_control)) "$programs$traps"
    descend find_programs "$1"
    [ "$3" = "$programs$traps" ] || shells="$shells $1"
    [ "$2" = 0 ] || traps="$traps $1"
  elif [ $handles = 0 ] || only_tidies_up || is_launcher "$1"; then
    descend find_programs "$1"
  else
    programs="$programs $1"
    # One that only waits for its child to exit may never pass the signal on.
    read -r line <"/proc/$1/wchan"
    set -- "$1" "$shells"
    if [ "$line" = do_wait ]; then descend find_programs "$1"; else descend find_askers "$1"; fi
    # It would wait for ever for a shell that was suspended.
    shells=$2
  fi
}

find_askers() {
  asks_to_be_told "$1" && programs="$programs $1"
  descend find_askers "$1"
}

end_helper() {
  kill -TERM "$1"
  descend end_helper "$1"
}

# A shell runs its trap only once its present command has ended.
end_command() {
  inspect "$1" && [ $background = 0 ] || return
  case "$traps " in *" $1 "*) return 0 ;; esac
  kill -TERM "$1"; kill -CONT "$1"
  descend end_command "$1"
}

await() {
  for each; do
    while inspect "$each" && [ "$state" != Z ]; do sleep 0.1; done
  done
}

exec 2>/dev/null
variable=$1 roots= programs= shells= traps=
for path in /proc/[0-9]*; do
  inspect "${path#/proc/}" && eval "children_$parent=\"\$children_$parent ${path#/proc/}\""
done
descend find_roots 0
for root in $roots; do find_programs "$root"; done
# The kubelet's signal is enough where the first process is the only program.
case $roots in " "*" "*) ;; *) [ "$programs$traps" = "$roots" ] && [ "$programs" ] && exit ;; esac

kill -STOP $shells
if [ "$programs" ]; then
  kill -TERM $programs
  await $programs
  # With the helpers gone too, `tee` and its like pass on the last output and end.
  for program in $programs; do descend end_helper "$program"; done
  sleep 0.2
fi
for shell in $traps; do
  kill -TERM "$shell"; kill -CONT "$shell"
  descend end_command "$shell"
  await "$shell"
done
kill -TERM $shells; kill -CONT $shells
exit 0
