"""`train`, `sweep` and `compare`."""

import click

from formats.records import Level
from toolkit.cli import options as o
from toolkit.cli import output
from toolkit.cli.command import Command
from toolkit.cli.commands.movl import MOVL
from toolkit.cli.examples import EXAMPLES
from toolkit.cli.options import PATH, Option, Options, choice
from toolkit.cohort.protocol import SplitBy
from toolkit.models.mil.heads import HEADS, SWITCHES, Head
from toolkit.models.mil.settings import Domain
from toolkit.tasks.options import TaskName

TASK: Options = {
    "task": Option(choice(TaskName), "What is predicted.", default="classification"),
    "level": Option(
        choice(Level),
        "With patient, a patient's slides are one sample.",
        default="slide; patient for survival",
    ),
    **o.OUTCOMES,
    **o.SURVIVAL_AT,
    "positive": Option(str, "The class that AUPRC and sensitivity are about.", "CLASS", once=True),
    "sensitivity": Option(float, "Choose a threshold that finds this share of positives.", "X"),
}
FOLDS: Options = {
    "folds": Option(int, "Folds of cross-validation.", "N"),
    "repeats": Option(int, "Repeats of it, each with other folds.", "N"),
    "split_by": Option(choice(SplitBy), "What stays within one fold."),
    "one_slide_per_patient": Option(
        bool, "Treat a slide with no known patient as its own patient."
    ),
    "seed": Option(int, "The random seed of the folds and the training.", "N"),
}

HELD_OUT: Options = {
    "split_column": o.column("Your own split: train and test, or each slide's fold."),
    "test": Option(PATH, "An external test set.", "PATH", repeatable=True),
    "test_labels": Option(PATH, "Its labels, if they are not in --labels.", "TABLE", once=True),
}

SLIDE_MODEL: Options = {
    "preset": Option(
        click.Choice(sorted({head.preset for head in HEADS.values()})),
        "paper is the model as published.",
    ),
    "k": Option(int, "Cluster features into this many prototypes first.", "N"),
    "normalize": Option(bool, "L2-normalise features before clustering."),
    "guided": Option(
        bool, "For small lesions: add a first model's top tiles to each bag. Needs features."
    ),
    "guide": Option(PATH, "The run that picked the exemplars of packed or merged bags.", "RUN"),
    "epochs": Option(int, "Passes over the training slides.", "N", "by task, 8 to 25"),
    "members": Option(int, "Networks in the ensemble.", "N", "4"),
    "learning_rate": Option(float, "The peak learning rate.", "X"),
    "augment": Option(
        bool, "Train with noise and dropout.", default="on, unless guided", negatable=True
    ),
    "site_damping": Option(
        float,
        "How far to shrink the feature directions in which hospitals differ (a batch-effect "
        "correction). 0 is off.",
        "X",
    ),
    "domain": Option(choice(Domain), "Train a domain adversary on slides or on sites."),
    "alpha": Option(float, "How fast the adversary's gradient reversal rises.", "X"),
    "remix": Option(bool, "On bags: augment by mixing bags of one class (ReMix)."),
    "instance_loss": Option(bool, "Add CLAM's instance-level loss."),
}


def _slide_model(head: Head) -> Command:
    hidden = [name for name in SWITCHES if name not in head.switches]
    if sum(other.model == head.model for other in HEADS.values()) == 1:
        hidden.append("preset")
    if head.mean_only:
        hidden += ["domain", "alpha"]
    return Command(
        head.model,
        "train:train",
        head.summary,
        {"INPUTS...": "Bag datasets, packs or feature datasets."},
        {
            "Options": {**o.RUN_FOLDER, **o.pick(o.LABELS, "labels"), **o.DEVICE, **o.ASSUME},
            "Label table": o.COLUMNS,
            "Task": TASK,
            "Evaluation": {**FOLDS, **HELD_OUT},
            "Model": SLIDE_MODEL,
            **o.KEYS,
        },
        fixed={"model": head.model},
        hidden=hidden,
    )


TRAIN = click.Group(
    "train",
    [*(_slide_model(head) for head in HEADS.values() if head.preset == "default"), MOVL],
    help="Train and evaluate a model.",
    epilog=f"Example: toolkit train protomixer {EXAMPLES['protomixer']}",
)

SWEEP = Command(
    "sweep",
    "sweep:sweep",
    "Train ProtoMixer for several numbers of prototypes, and compare.",
    {"FEATURES": "A feature dataset."},
    {
        "Options": {
            **o.output("DIR", "A folder for the bags, runs and sweep.csv."),
            **o.pick(o.LABELS, "labels"),
            **o.DEVICE,
        },
        "Label table": o.COLUMNS,
        "Task": TASK,
        "Evaluation": FOLDS,
        "Model": {
            **o.sizes("The numbers of prototypes.", "the paper's nine, 1 to 16"),
            **o.pick(SLIDE_MODEL, "preset", "epochs"),
        },
    },
    finish=output.comparison,
)

COMPARE = Command(
    "compare",
    "compare:compare",
    "Show runs side by side, with time per epoch and memory.",
    {"RUNS...": "Run folders."},
    {"Options": {"out": Option(PATH, "Also write every column to this CSV file.", "FILE")}},
    finish=output.comparison,
)
