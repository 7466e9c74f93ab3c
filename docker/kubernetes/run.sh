#!/usr/bin/env bash
# Runs the Jobs one after another, then shows which slides failed. Run again to resume.
#
#   run.sh [FILE]     jobs.yaml (volumes) by default, or bucket.yaml
set -euo pipefail
jobs=${1:-jobs.yaml}
[[ -f $jobs && $# == 1 ]] || jobs=$(dirname "$0")/$jobs
[[ -f $jobs ]] || { echo "There is no file $1. Give jobs.yaml or bucket.yaml." >&2; exit 2; }
for step in embed cluster train summary; do
    kubectl delete job "$step" --ignore-not-found
    kubectl apply --filename "$jobs" --selector "step=$step"
    state=
    until [[ $state == *Complete* ]]; do
        sleep 10
        state=$(kubectl get job "$step" --output 'jsonpath={.status.conditions[*].type}')
        [[ $state != *Failed* ]] || { kubectl logs "job/$step"; exit 1; }
    done
done
kubectl logs job/summary
