#!/usr/bin/env bash
# Runs the Jobs of jobs.yaml one after another, then shows which slides failed. Run again to resume.
set -euo pipefail
for step in embed cluster train summary; do
    kubectl delete job "$step" --ignore-not-found
    kubectl apply --filename "$(dirname "$0")/jobs.yaml" --selector "step=$step"
    state=
    until [[ $state == *Complete* ]]; do
        sleep 10
        state=$(kubectl get job "$step" --output 'jsonpath={.status.conditions[*].type}')
        [[ $state != *Failed* ]] || { kubectl logs "job/$step"; exit 1; }
    done
done
kubectl logs job/summary
