"""`train movl`."""

from dataclasses import replace

from toolkit.cli import options as o
from toolkit.cli.command import Command
from toolkit.cli.options import PATH, Option, Options, choice
from toolkit.models.movl import settings as movl

MOVL_METHOD: Options = {
    "preset": Option(choice(movl.Preset), "paper is the recipe as published.", default="default"),
    "backbone": Option(str, "resnet18, resnet50, clip-vit-b32, or any other encoder.", "NAME"),
    "strategy": Option(
        choice(movl.Strategy),
        "What is trained: lp is the linear probe, vp the visual prompt, mix both, and full the "
        "whole backbone.",
    ),
    "epochs": Option(int, "Passes over the training images.", "N"),
    "prompt": Option(
        choice(movl.PromptKind),
        "Where the prompt goes. deep is a border, and an offset in every normalisation layer.",
        default="deep",
    ),
    "prompt_size": Option(int, "The border's or patch's width in pixels.", "N"),
    "init": Option(choice(movl.Init), "How the prompt is initialised."),
    "loss": Option(choice(movl.Loss), "ce is plain cross-entropy."),
    "alpha": Option(float, "The weight of the joint loss's discrepancy term.", "X"),
    "augment": Option(
        bool, "Flip, rotate and recolour training images.", default="on", negatable=True
    ),
    "whiten": Option(bool, "Train the probe on whitened features.", default="on", negatable=True),
    "l2": Option(float, "The weight of the probe's L2 penalty.", "X", "10"),
    "matching": Option(
        choice(movl.Matching), "For vp: how ImageNet's classes are matched to yours."
    ),
    "class_text": Option(str, "For vp on CLIP: a class's phrase.", "CLASS=TEXT", repeatable=True),
    "learning_rate": Option(float, "The peak learning rate.", "X", "by strategy and backbone"),
    "batch_size": Option(int, "Images in a step.", "N", "as published"),
    "seed": Option(int, "The random seed of the split and the training.", "N"),
}

MOVL_DATA: Options = {
    "annotations": Option(PATH, "Label tiles from annotations, a file for each slide.", "DIR"),
    "background": Option(str, "The class of tiles that no annotation touches.", "CLASS"),
    "hold_out": Option(str, "Test on this hospital.", "SITE", repeatable=True),
    "split_column": Option(str, "The column of train, val and test.", "NAME", "split", once=True),
}
MOVL = Command(
    "movl",
    "train_movl:train_movl",
    "Adapt a frozen backbone to labelled images with MoVL.",
    {"IMAGES": "A folder of images, a MedMNIST .npz file, or a tile dataset."},
    {
        "Options": {**o.RUN_FOLDER, **o.DEVICE, **o.PRECISION},
        "Method": MOVL_METHOD,
        "Data": MOVL_DATA,
        "Label table": {
            **o.LABELS,
            "slide_column": replace(
                o.LABELS["slide_column"],
                help="The column of image or slide ids.",
                alias="--image-column",
            ),
        },
    },
)
