"""Messages on standard error."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import Literal


def printable(text: str) -> str:
    """Ids and labels come from other people's files, and must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        wipe_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        return wipe_bar + level + printable(super().format(record))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(style: Literal["text", "json"]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if style == "json" else _Plain())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("toolkit").setLevel(logging.INFO)
