"""`doctor` and `demo`."""

from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option

DOCTOR = Command(
    "doctor",
    "doctor:doctor",
    "Check the readers, GPU, CPU, weights and write access.",
    {},
    {"Options": {"out": Option(PATH, "A folder that you mean to write to.", "DIR"), **o.DEVICE}},
    finish=output.findings,
)

DEMO = Command(
    "demo",
    "demo:demo",
    "Run the whole job on a small synthetic cohort.",
    {},
    {"Options": o.output("DIR", "A folder for all that it makes.")},
)
