"""The scheduler recipes, with no scheduler. docker/check_recipes.sh runs a real Slurm."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from toolkit.cli.app import app

DOCKER = Path(__file__).parent.parent / "docker"


def pods(name):
    jobs = yaml.safe_load_all((DOCKER / "kubernetes" / name).read_text())
    return [job["spec"]["template"]["spec"] for job in jobs]


def test_the_kubelet_cannot_rewrite_the_slide_archive():
    claims = [v.get("persistentVolumeClaim") for pod in pods("jobs.yaml") for v in pod["volumes"]]
    inputs = [claim for claim in claims if claim and claim["claimName"] == "toolkit-input"]
    assert inputs and all(claim.get("readOnly") for claim in inputs)


def test_the_bucket_recipe_makes_the_same_calls_with_no_claim():
    for with_volumes, pod in zip(pods("jobs.yaml"), pods("bucket.yaml"), strict=True):
        assert all("emptyDir" in volume for volume in pod["volumes"])
        (container,) = pod["containers"]
        call = " ".join(container["args"]).replace("$(INPUT)", "/input").replace("$(WORK)", "/work")
        assert call.split() == with_volumes["containers"][0]["args"]


@pytest.mark.parametrize("pod", pods("bucket.yaml"), ids=lambda p: p["containers"][0]["args"][0])
def test_a_jobs_arguments_parse(pod):
    arguments = [a.replace("$(JOB_COMPLETION_INDEX)", "0") for a in pod["containers"][0]["args"]]
    command = app
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("toolkit", arguments)


def test_a_requeued_slurm_job_keeps_its_log(tmp_path):
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\ncat > "$0.in"; echo "$@" >> "$0.calls"')
    sbatch.chmod(0o755)
    subprocess.run(
        [DOCKER / "slurm/submit.sh", tmp_path, sbatch, tmp_path / "work"],
        env={"PATH": f"{tmp_path}:{os.defpath}"},
        check=True,
    )
    calls = (tmp_path / "sbatch.calls").read_text().splitlines()
    modes = [call.rpartition("--open-mode=")[2].split()[0] for call in calls]
    assert modes == ["append"] * 4 + ["truncate"]  # the summary must show the latest state alone
