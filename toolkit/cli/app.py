"""The `toolkit` command, and its exit statuses."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated, Literal, NoReturn

import typer

from formats.errors import Refused, SlideError
from toolkit.cli import data, steps, train
from toolkit.cli.logs import configure_logging
from toolkit.cli.movl import movl
from toolkit.version import __version__

log = logging.getLogger(__name__)

REFUSED, BROKE_OFF = 2, 3

app = typer.Typer(
    help="Slides to tiles, features, prototype bags and slide classifiers.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"auto_envvar_prefix": "TOOLKIT"},
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_show_version, allow_from_autoenv=False
        ),
    ] = False,
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="json writes one object a line.")
    ] = "text",
) -> None:
    configure_logging(log_format)


def doctor(
    out: Annotated[Path, typer.Option(help="A folder that you mean to write to.")] = Path(),
) -> None:
    """Check the readers, GPU, CPU, weights and write access, and say how to mend each fault."""
    from toolkit.workflows.doctor import examine

    findings = examine(out)
    for finding in findings:
        typer.echo(finding)
    if any(finding.level == "fault" for finding in findings):
        raise typer.Exit(1)


def demo(out: Annotated[Path, typer.Option(help="A folder for all that it makes.")]) -> None:
    """Run the whole job on a small synthetic cohort."""
    from toolkit.workflows.demo import run_demo

    run_demo(out)


for panel, commands in {
    "The main job": (steps.tile, steps.embed, steps.cluster, train.predict),
    "Experiments": (train.sweep, train.compare),
    "Other sites and tools": (data.pack, data.merge, data.import_, data.export),
    "Checks and set-up": (data.report, data.inspect, data.verify, steps.fetch, doctor, demo),
}.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
train.train_app.command("movl")(movl)
app.add_typer(train.train_app, name="train", rich_help_panel="The main job")


class _Stopped(BaseException):
    """A signal asked us to stop."""


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    for later in (signal.SIGINT, signal.SIGTERM):  # must not cut the clean-up short
        signal.signal(later, signal.SIG_IGN)
    raise _Stopped(signal.Signals(number).name)


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    gc.set_threshold(100_000)  # the default collects again and again while torch is imported
    status = BROKE_OFF
    try:
        app(prog_name="toolkit")
    except SystemExit as done:
        status = int(done.code or 0)
    except (Refused, SlideError) as error:
        log.error(error)
        status = REFUSED
    except _Stopped as stop:
        log.error(f"Stopped by {stop}. Finished work is kept: the same call resumes.")
    except OSError as error:
        log.error(f"{error}. Finished work is kept: put that right, and the same call resumes.")
    except Exception:
        log.exception("The step broke off. Finished work is kept.")
    # All files are closed. Waiting for cancelled threads, or for torch to unload, gains nothing.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(status)
