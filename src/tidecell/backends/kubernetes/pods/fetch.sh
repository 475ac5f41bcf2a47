# Runs a dataset's `fetch` so that no job finds half of it, or a mix of two versions.
#
# Each step has a container of its own, which starts only if the one before has succeeded:
#
#   prepare FOLDER STAGE OWN IS_READ    makes the staging folder, STAGE/new
#   run FOLDER COMMAND...               has only that, mounted in place of FOLDER's parent
#   settle FOLDER STAGE OWN             puts what the command fetched in FOLDER's place
#
# The file OWN exists if Tidecell made the folder. `node/datasets/caches.py` has the same rules, for
# machines. It cannot run here, since the dataset's image need not have Python.

clear() {
    rm -rf "$1"/* "$1"/.[!.]* "$1"/..?*
}

# What somebody else has put in the folder is never deleted.
is_own() {
    [ ! -L "$folder" ] && { [ -e "$own" ] || [ -z "$(ls -A "$folder" 2>/dev/null)" ]; }
}

# Deleting it in place could be cut short, and leave half.
set_aside() {
    [ ! -e "$folder" ] || mv "$folder" "$stage/old"
}

prepare() {
    set -e
    stage=$1 own=$2 is_read=$3
    rm -rf "$stage"
    # The command may run as any user, and others must not get at what it writes.
    mkdir -m 700 "$stage"
    mkdir -m 777 "$stage/new"
    if [ -z "$is_read" ] && is_own; then
        set_aside
        rm -rf "$own" "$stage/old"
    fi
}

# No later container runs after a failure, so this one frees the room.
give_up() {
    # Archives often unpack to read-only folders, from which only root could delete.
    chmod -R u+rwx "$folder" 2>/dev/null
    clear "${folder%/*}"
    exit "$1"
}

run() {
    # The command's own user makes it, since tar and rsync set its mode and its times.
    mkdir "$folder" && cd "$folder" || exit
    # A container's first process gets no signal for which it has no handler.
    trap 'kill "$!"; wait "$!"; give_up 143' TERM
    "$@" &
    wait "$!" || give_up "$?"
}

settle() {
    set -e
    stage=$1 own=$2 fetched=$1/new/${folder##*/}
    # STAGE/new itself stays, since the kubelet has it mounted until the pod is gone.
    trap 'clear "$stage/new"; rm -rf "$stage/old"' EXIT
    trap '' TERM
    if [ -L "$fetched" ] || [ ! -d "$fetched" ]; then
        echo "the command has removed its folder" >&2
        exit 1
    elif is_own; then
        touch "$own"
        set_aside
        mv "$fetched" "$folder"
    else
        for each in "$fetched"/* "$fetched"/.[!.]* "$fetched"/..?*; do
            [ -e "$each" ] || [ -L "$each" ] || continue
            # A link is whole at once and takes no room, but cannot lead to another disk.
            cp -alf "$each" "$folder/" 2>/dev/null || cp -af "$each" "$folder/"
        done
    fi
}

step=$1 folder=$2
shift 2
"$step" "$@"
