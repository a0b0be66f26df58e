#!/bin/bash
#SBATCH --job-name=gpudcis
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#
# apptainer build gpudcis.sif docker-daemon://gpudcis:gpu
# sbatch container/slurm.sbatch SLIDES RESULTS
# If the time runs out, submit it again: finished slides are skipped.
set -euo pipefail

slides=${1:?name the directory of slides}
results=${2:?name the directory for the results}
kernels=$HOME/.cache/gpudcis
mkdir -p "$results" "$kernels"

# A clean environment would drop Slurm's choice of GPUs.
export APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES
exec apptainer run --nv --cleanenv --no-home \
    --bind "$slides:/data/in:ro" --bind "$results:/data/out" --bind "$kernels:/cache" \
    gpudcis.sif run /data/in --out /data/out
