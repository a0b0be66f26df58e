#!/bin/sh
# Runs the images that build.sh made with an unknown uid, no network and a read-only inbox.
# Run as root. Arguments: the targets (default `cpu gpu`).
set -eu
export STORAGE_DRIVER="${STORAGE_DRIVER:-vfs}" BUILDAH_ISOLATION=chroot
scratch=$(mktemp -d)
container=''
trap 'stop_watcher || true; [ -z "$container" ] || buildah rm "$container" >/dev/null; rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
install -d -m 1777 "$scratch/in" "$scratch/out" "$scratch/cache"

fail() {
    echo "FAILED: $1" >&2
    cat "$scratch/log" >&2
    exit 1
}

create_container() {
    container=$(buildah from --pull-never "localhost/gpudcis:$1")
    buildah config --volume /cache- "$container"  # buildah would mount its own volume over ours.
}

run_in_container() {
    unshare --net buildah run --user 54321:54321 --volume "$scratch/in:/data/in:ro" --volume "$scratch/out:/data/out" \
        --volume "$scratch/cache:/cache" "$container" -- "$@"
}

stop_watcher() {
    [ -n "${watcher:-}" ] || return 0
    # The chroot shares the host's process ids.
    kill "$(sed 's/.*"pid": \([0-9]*\).*/\1/' "$scratch/out/.gpudcis/activity.json")"
    wait "$watcher"
    watcher=''
}

check_watched_slide() {
    run_in_container tini -s -- entrypoint 2>"$scratch/log" &
    watcher=$!
    cp "$scratch/out/drawn.tif" "$scratch/in/$1"
    until grep -qs '"event": "finished"' "$scratch/log"; do
        kill -0 "$watcher" 2>/dev/null || { watcher=''; fail "the watcher ended"; }
        sleep 1
    done
    grep -q '"status": "ok"' "$scratch/out/$1/result.json" || fail "$1 was not analysed"
    run_in_container gpudcis status /data/out --health || fail "the health check"
    stop_watcher || fail "SIGTERM did not stop the watcher cleanly"
    : >"$scratch/log"
}

check_cpu_image() {
    check_watched_slide first.tif
    [ -n "$(find "$scratch/cache" -name '*.nbc')" ] || fail "no kernels were cached"
    touch "$scratch/restart"
    check_watched_slide second.tif
    [ -z "$(find "$scratch/cache" -name '*.nbc' -newer "$scratch/restart")" ] || fail "kernels were compiled again"
    [ -z "$(find "$(buildah mount "$container")" -xdev -user 54321)" ] || fail "it wrote to the root file system"
    echo "The CPU image analysed a watched slide, and kept its kernels across a restart."
}

check_gpu_image() {
    status=0
    run_in_container env CUDA_VISIBLE_DEVICES= timeout 300 entrypoint 2>"$scratch/log" || status=$?
    if [ "$status" != 2 ] || ! grep -q 'no usable GPU' "$scratch/log"; then
        fail "the GPU image did not refuse to start"
    fi
    run_in_container entrypoint run /data/out/drawn.tif --out /data/out/gpu-image --device cpu 2>"$scratch/log" ||
        fail "the GPU image's CPU path"
    echo "The GPU image refuses to start without a GPU, and its packages analyse a slide on the CPU when told to."
}

[ $# -gt 0 ] || set -- cpu gpu
for target in "$@"; do
    create_container "$target"
    run_in_container env NUMBA_CACHE_DIR=/data/out/scratch python -c \
        'from gpudcis.diagnostics.synthetic import draw_slide; draw_slide("/data/out/drawn.tif", size_mm=1)'
    if [ "$target" = cpu ]; then check_cpu_image; else check_gpu_image; fi
    buildah rm "$container" >/dev/null
    container=''
done
