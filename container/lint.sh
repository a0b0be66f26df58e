#!/bin/sh
# Checks the Dockerfile, the Compose file, the Kubernetes manifest and the scripts, with no container engine.
# Needs micromamba, npx and uv, which fetch the checkers.
set -eu
cd "$(dirname "$0")/.."

tools=$PWD/build/container-tools
[ -d "$tools" ] || micromamba create --quiet --yes --prefix "$tools" --channel conda-forge docker-compose shellcheck

# It reports a warning without failing, so any output counts.
findings=$(npx --yes dockerfile-utils@0.16.3 lint Dockerfile) || findings=${findings:-dockerfile-utils failed}
[ -z "$findings" ] || { echo "$findings" >&2; exit 1; }
INBOX=/in RESULTS=/out RUN_AS=1:1 "$tools/bin/docker-compose" --file container/compose.yaml --profile "*" config --quiet
uv tool run --quiet kubernetes-validate@1.37.0 --strict --quiet container/kubernetes.yaml
"$tools/bin/shellcheck" container/*.sh container/slurm.sbatch
echo "The container files are valid."
