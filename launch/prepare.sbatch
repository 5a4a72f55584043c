#!/usr/bin/env bash
# Tokenize data as a job array, with the flags of `pulse-train data prepare`. Each task does a shard.
#
#   sbatch launch/prepare.sbatch --model MODEL --data-path 'web/*.gz' --output tokens
#   sbatch --array=0-63 launch/prepare.sbatch --model MODEL --data-path 'web/*.gz' --output tokens
#
# The array must count from 0 without a gap. If a task did not finish, submit the same again.
#SBATCH --job-name=pulse-prepare
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --output=%x-%a-%A.log
set -euo pipefail

exec pulse-train data prepare "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
