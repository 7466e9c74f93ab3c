#!/usr/bin/env bash
# Runs the scheduler recipes on a synthetic cohort with one damaged slide.
#
#   check_recipes.sh [slurm] [requeue] [snakemake] [snakemake_slurm] [schemas] [bucket] [snakemake_kubernetes]
#
# `toolkit` and its `python` must be on PATH, and for each check:
#   slurm, requeue    Debian's slurmctld, slurmd, slurm-client and munge; starts its own node, as root
#   snakemake         snakemake
#   snakemake_slurm   all of those, and snakemake-executor-plugin-slurm
#   schemas           kubernetes-validate and check-jsonschema; also runs these recipes' own arguments
#   bucket            SeaweedFS's weed
#   snakemake_kubernetes   weed, kubernetes-validate, and snakemake with its plug-ins for Kubernetes and S3
set -euo pipefail
here=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT
input="$scratch/my input"
python "$here/cohort.py" "$input"

names_the_damage() { grep -q "^ok: 12" "$1" && grep "damaged: .*truncated" "$1"; }  # SUMMARY

ended_well() {  # WORK SUMMARY
    toolkit verify "$1/run"
    names_the_damage "$2"
}

start_slurm() {
    local state=$scratch/slurm
    [[ ! -d $state ]] || return 0
    mkdir "$state" && chmod 755 "$scratch"
    export SLURM_CONF=$state/slurm.conf
    cat > "$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=1,sched_interval=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=64000
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
    mungekey --create --keyfile "$state/munge.key"
    munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
        --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" 2> "$state/munged.log" &
    sleep 1
    slurmctld -D 2> "$state/slurmctld.log" &
    slurmd -D 2> "$state/slurmd.log" &
    sleep 3
}

submit() {  # WORK
    start_slurm
    CPU_JOB=--cpus-per-task=1 GPU_JOB=--cpus-per-task=1 \
        "$here/slurm/submit.sh" "$input/slides" "$input/labels.csv" "$1"
}

wait_for() {  # COMMAND...
    for _ in $(seq 900); do "$@" && return; sleep 1; done
    return 1
}

queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

check_slurm() {
    local work=$scratch/slurm-work
    SHARDS=2 submit "$work"
    wait_for queue_is_empty
    ended_well "$work" "$work/logs/summary.out"
}

check_requeue() {  # with a stand-in for the toolkit, which waits until it is requeued
    local work=$scratch/requeue-work
    echo 'echo "attempt ${SLURM_RESTART_COUNT:-0}"; [[ $1 != tile || $SLURM_RESTART_COUNT ]] || sleep 600' \
        > "$scratch/stand-in"
    SHARDS=1 TOOLKIT="bash $scratch/stand-in" submit "$work"
    wait_for grep -qrs "attempt 0" "$work/logs"
    scontrol requeue "$(squeue --noheader --name tile --format %i)"
    wait_for queue_is_empty
    [[ $(grep attempt "$work"/logs/tile-*) == $'attempt 0\nattempt 1' ]]
}

run_snakemake() {  # WORK OPTION...
    snakemake --snakefile "$here/snakemake/Snakefile" --directory "$scratch" --quiet rules "${@:2}" \
        --config "slides=$input/slides" "labels=$input/labels.csv" "work=$1" shards=2
    ended_well "$1" "$1/summary.txt"
}

check_snakemake() { run_snakemake "$scratch/snakemake-work" --cores 2; }

check_snakemake_slurm() {
    start_slurm
    # The executor's jobs lose SLURM_CONF before they call srun.
    mkdir "$scratch/bin"
    printf '#!/bin/sh\nSLURM_CONF=%q exec %q "$@"\n' "$SLURM_CONF" "$(command -v srun)" > "$scratch/bin/srun"
    chmod +x "$scratch/bin/srun"
    # This Slurm keeps no accounts, so sacct would never tell that a job has ended.
    PATH=$scratch/bin:$PATH run_snakemake "$scratch/snakemake-slurm-work" --executor slurm --jobs 2 \
        --max-threads 1 --slurm-status-command squeue --slurm-init-seconds-before-status-checks 5
}

check_schemas() {
    kubernetes-validate --strict "$here"/kubernetes/*.yaml
    check-jsonschema --builtin-schema vendor.compose-spec "$here/compose.yaml"
    for recipe in compose.yaml kubernetes/jobs.yaml; do
        local work=$scratch/${recipe##*/}-work
        python "$here/run_arguments.py" "$here/$recipe" "$input" "$work" > "$scratch/summary"
        ended_well "$work" "$scratch/summary"
    done
}

in_bucket() {  # RECIPE
    python "$here/check_bucket.py" "$1" "$input" > "$scratch/summary"
    names_the_damage "$scratch/summary"
}

check_bucket() { in_bucket kubernetes; }

check_snakemake_kubernetes() { in_bucket snakemake; }

for check in ${@:-slurm requeue snakemake snakemake_slurm schemas bucket snakemake_kubernetes}; do
    "check_$check"
    echo "$check passed"
done
