#!/usr/bin/env bash
# Runs the scheduler recipes on a synthetic cohort with one damaged slide.
#
#   check_recipes.sh [slurm] [snakemake] [schemas]
#
# `toolkit` and its `python` must be on PATH, and for each check:
#   slurm       Debian's slurmctld, slurmd, slurm-client and munge; starts its own node, as root
#   snakemake   snakemake
#   schemas     kubernetes-validate and check-jsonschema; also runs these recipes' own arguments
set -euo pipefail
here=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
input="$scratch/my input"
python "$here/cohort.py" "$input"

ended_well() {  # WORK SUMMARY
    toolkit verify "$1/run"
    grep -q "^ok: 12" "$2"
    grep "damaged: .*truncated" "$2"
}

check_slurm() {
    local state=$scratch/slurm work=$scratch/slurm-work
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
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=1,sched_interval=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
    mungekey --create --keyfile "$state/munge.key"
    munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
        --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" 2> "$state/munged.log" &
    trap 'kill $(jobs -p)' EXIT
    sleep 1
    slurmctld -D 2> "$state/slurmctld.log" &
    slurmd -D 2> "$state/slurmd.log" &
    sleep 3
    SHARDS=2 CPU_JOB=--cpus-per-task=1 GPU_JOB=--cpus-per-task=1 \
        "$here/slurm/submit.sh" "$input/slides" "$input/labels.csv" "$work"
    for _ in $(seq 600); do [[ -n $(squeue --noheader) ]] || break; sleep 1; done
    ended_well "$work" "$work/logs/summary.out"
}

check_snakemake() {
    local work=$scratch/snakemake-work
    snakemake --snakefile "$here/snakemake/Snakefile" --directory "$scratch" --cores 2 --quiet rules \
        --config "slides=$input/slides" "labels=$input/labels.csv" "work=$work" shards=2
    ended_well "$work" "$work/summary.txt"
}

check_schemas() {
    kubernetes-validate --strict "$here/kubernetes/jobs.yaml"
    check-jsonschema --builtin-schema vendor.compose-spec "$here/compose.yaml"
    for recipe in compose.yaml kubernetes/jobs.yaml; do
        local work=$scratch/${recipe##*/}-work
        python "$here/run_arguments.py" "$here/$recipe" "$input" "$work" > "$scratch/summary"
        ended_well "$work" "$scratch/summary"
    done
}

for check in ${@:-slurm snakemake schemas}; do
    "check_$check"
    echo "$check passed"
done
