#!/bin/sh
# Builds the images with no container engine or registry: buildah builds on a local equivalent of the Dockerfile's
# base image, made from debootstrap and conda-forge's Python. Run as root. Arguments: the targets (default `cpu gpu`).
set -eu
cd "$(dirname "$0")/.."
export STORAGE_DRIVER="${STORAGE_DRIVER:-vfs}" BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
python_version=$(cat .python-version)
base=localhost/gpudcis-base:$python_version

if ! buildah inspect --type image "$base" >/dev/null 2>&1; then
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    debootstrap --variant=minbase trixie "$root"
    micromamba create --quiet --yes --always-copy --channel conda-forge --prefix "$root/opt/python" \
        --relocate-prefix /opt/python "python=$python_version"
    ln -s /opt/python/bin/python3 "$root/usr/local/bin/python3"
    rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --rm "$container" "$base"
fi

[ $# -gt 0 ] || set -- cpu gpu
for target in "$@"; do
    # The host's certificates are mounted during the build only.
    buildah build --pull-never --target "$target" --tag "localhost/gpudcis:$target" --build-arg BASE="$base" \
        --volume /etc/ssl/certs/ca-certificates.crt:/run/host.crt:ro --build-arg PIP_CERT=/run/host.crt .
done
