# Runs a dataset's `fetch` so that no job finds half of it, or a mix of two versions.
#
# This follows `node/datasets/caches.py`. The present folder is a new one beside the dataset's, and
# takes its place only once the command has succeeded.
folder=$1 next=$2 own=$3 is_read=$4
shift 4

clear() {
    for each in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        rm -rf "$each" || exit
    done
}

# What somebody else has put in the folder is never deleted.
is_own() {
    [ ! -L "$folder" ] && { [ -e "$own" ] || [ -z "$(ls -A "$folder" 2>/dev/null)" ]; }
}

if [ -z "$is_read" ] && is_own; then
    rm -rf "$folder" "$own"
fi
clear "$next"

# A container's first process gets no signal for which it has no handler.
trap 'kill "$!"; wait "$!"; clear "$next"; exit 143' TERM
"$@" &
wait "$!"
code=$?
trap '' TERM

if [ "$code" = 0 ] && is_own; then
    touch "$own" && rm -rf "$folder" && mv "$next" "$folder"
    exit
elif [ "$code" = 0 ]; then
    cp -Rp "$next/." "$folder"
    code=$?
fi
clear "$next"
exit "$code"
