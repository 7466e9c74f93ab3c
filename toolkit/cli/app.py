"""The `toolkit` command, and its exit statuses."""

import atexit
import contextlib
import gc
import logging
import os
import signal
import sys
from types import FrameType
from typing import Literal, NoReturn

import click

from formats.errors import Refused, SlideError, StorageError
from toolkit.cli.commands import (
    embedding,
    interop,
    prediction,
    removal,
    setup,
    sharing,
    tiling,
    training,
)
from toolkit.cli.logs import configure_logging
from toolkit.version import __version__

log = logging.getLogger(__name__)

REFUSED, BROKE_OFF = 2, 3
COMMANDS: dict[str, list[click.Command]] = {
    "The main job": [
        tiling.TILE,
        embedding.EMBED,
        embedding.CLUSTER,
        training.TRAIN,
        prediction.PREDICT,
    ],
    "Experiments": [prediction.EVALUATE, training.SWEEP, training.COMPARE],
    "Other sites and tools": [
        sharing.PACK,
        sharing.MERGE,
        sharing.IDENTIFY,
        removal.REMOVE,
        embedding.RECIPE,
        interop.IMPORT,
        interop.EXPORT,
    ],
    "Checks and set-up": [
        prediction.REPORT,
        sharing.INSPECT,
        sharing.VERIFY,
        embedding.ENCODERS,
        embedding.FETCH,
        setup.DOCTOR,
        setup.DEMO,
    ],
}


class _Toolkit(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:8}", each.help or "") for each in commands])


@click.group(
    cls=_Toolkit,
    commands=[command for commands in COMMANDS.values() for command in commands],
    context_settings={"auto_envvar_prefix": "TOOLKIT"},
    epilog="Any option can also be set as TOOLKIT_<COMMAND>_<OPTION>.",
)
@click.version_option(__version__, message="%(version)s", allow_from_autoenv=False)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json writes one object a line.",
)
def app(log_format: Literal["text", "json"]) -> None:
    """Slides to tiles, features, prototype bags and slide classifiers."""
    configure_logging(log_format)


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
    except (OSError, StorageError) as error:
        log.error(f"{error}. Finished work is kept: put that right, and the same call resumes.")
    except Exception:
        log.exception("The step broke off. Finished work is kept.")
    # All files are closed. Waiting for cancelled threads, or for torch to unload, gains nothing.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(status)
