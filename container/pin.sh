#!/bin/sh
# Pins the packages of both images to the newest versions that pyproject.toml allows. Needs uv.
set -eu
cd "$(dirname "$0")/.."

pin_image() {
    requirements=container/requirements-$1.txt
    shift
    uv pip compile --quiet --upgrade --no-header --no-annotate --python-version "$(cat .python-version)" \
        --python-platform x86_64-manylinux_2_36 --output-file "$requirements" \
        --extra dask --extra dicomweb --extra s3 pyproject.toml "$@"
}

echo dask-cuda | pin_image gpu --extra cuda13 -
# A cluster can mix both images, and Dask needs the same versions on every node.
pin_image cpu --constraints container/requirements-gpu.txt
