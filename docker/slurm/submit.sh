#!/usr/bin/env bash
# Submits tile, embed and cluster as job arrays, then train, each after the one before.
#
#   submit.sh SLIDES LABELS WORK
#
# TOOLKIT      how to start it, such as "apptainer run --nv toolkit.sif"   (toolkit)
# SHARDS       jobs in each array                                          (8)
# MAX_FAILED   slides that may fail in each job before the chain stops     (10)
# CPU_JOB      sbatch options for tile, cluster and train
# GPU_JOB      sbatch options for embed
#
# Submitting again resumes. The last job lists the slides that failed, in WORK/logs/summary.out.
set -euo pipefail
[[ $# == 3 ]] || { sed -n '2,12s/^# \?//p' "$0" >&2; exit 2; }
slides=$(realpath "$1") labels=$(realpath "$2") work=$(realpath -m "$3")
toolkit=${TOOLKIT:-toolkit} shards=${SHARDS:-8} max_failed=${MAX_FAILED:-10}
read -ra cpu_job <<< "${CPU_JOB:---cpus-per-task=8 --mem=16G --time=4:00:00}"
read -ra gpu_job <<< "${GPU_JOB:---cpus-per-task=16 --mem=32G --time=4:00:00 --gpus=1}"
mkdir -p "$work/logs"

previous=()
# A requeued job keeps its id and so its log's name. It appends, to keep the reason why it stopped.
submit() {  # NAME COMMAND SBATCH_OPTION...
    local job
    job=$(printf '#!/usr/bin/env bash\nexec %s %s\n' "$toolkit" "$2" |
        sbatch --parsable --requeue --kill-on-invalid-dep=yes --job-name="$1" --open-mode=append \
            --output="$work/logs/$1-%A_%a.out" "${previous[@]}" "${@:3}")
    previous=("--dependency=afterok:${job%%;*}")
    echo "$1 $job"
}
quoted() { printf '%q ' "$@"; }
per_slide="--shard \$SLURM_ARRAY_TASK_ID/$shards --max-failed $max_failed"
array=--array=0-$((shards - 1))

submit tile "$(quoted tile "$slides" --out "$work/tiles") $per_slide" "$array" "${cpu_job[@]}"
submit embed "$(quoted embed "$work/tiles" --out "$work/features") $per_slide" "$array" "${gpu_job[@]}"
submit cluster "$(quoted cluster "$work/features" --out "$work/bags") $per_slide" "$array" "${cpu_job[@]}"
submit train "$(quoted train protomixer "$work/bags" --labels "$labels" --out "$work/run")" "${cpu_job[@]}"
submit summary "$(quoted inspect "$work/bags")" "${cpu_job[@]}" \
    --output="$work/logs/summary.out" --open-mode=truncate
