"""Runs a Compose or Kubernetes recipe's toolkit arguments in order, without containers.

Usage: python run_arguments.py RECIPE INPUT WORK
"""

import re
import subprocess
import sys
from pathlib import Path

import yaml

recipe, source, work = sys.argv[1:]
calls = []
for document in yaml.safe_load_all(Path(recipe).read_text()):
    if "services" in document:
        calls += [service["command"] for service in document["services"].values()]
        continue
    (container,) = document["spec"]["template"]["spec"]["containers"]
    for index in range(document["spec"].get("completions", 1)):
        calls.append([a.replace("$(JOB_COMPLETION_INDEX)", str(index)) for a in container["args"]])

places = {"/input": source, "$(INPUT)": source, "/work": work, "$(WORK)": work}
place = re.compile("|".join(map(re.escape, places)))
for call in calls:
    mounted = [place.sub(lambda found: places[found[0]], argument, count=1) for argument in call]
    subprocess.run(["toolkit", *mounted], check=True)
