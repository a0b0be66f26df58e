#!/bin/bash
# With no arguments, or only options: watch /data/in. Otherwise any gpudcis command, or `dask ...` on a cluster node.
set -eu

# Everything that is written outside the results goes here. Cached kernels are code, so each user keeps their own.
HOME=/cache/$(id -u)
if ! (umask 077 && mkdir -p "$HOME/tmp") 2>/dev/null || [ ! -w "$HOME" ] || [ ! -O "$HOME" ]; then
    echo "error: cannot keep compiled kernels in $HOME; mount a volume at /cache that user $(id -u) can write" >&2
    exit 2
fi
export HOME USER=gpudcis TMPDIR="$HOME/tmp" XDG_CACHE_HOME="$HOME"
export NUMBA_CACHE_DIR="$HOME/numba" CUPY_CACHE_DIR="$HOME/cupy" CUDA_CACHE_PATH="$HOME/cuda"

case "${1:-}" in
    --help) ;;
    '' | -*) set -- watch /data/in --out /data/out --config /etc/gpudcis.yaml "$@" ;;
    dask) exec "$@" ;;
esac

# The device is named, so that the GPU image stops without a GPU. A later --device wins.
case "$1" in
    run | watch | demo)
        command=$1
        shift
        set -- "$command" --device "$GPUDCIS_DEVICE" "$@"
        ;;
esac
exec gpudcis "$@"
