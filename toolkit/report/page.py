"""The parts of a report, and the page. The template escapes all text, and allows no script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import jinja2
from PIL import Image

from formats.tensors import Array
from toolkit.report.charts import Chart
from toolkit.version import __version__


@dataclass(frozen=True)
class Table:
    """`shades`, from 0 to 1, tint the cells after the first column."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    shades: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Strip:
    """A row of small pictures with a coloured key."""

    label: str
    colour: str
    pictures: Sequence[str] = ()


@dataclass(frozen=True)
class Card:
    title: str
    text: str = ""
    picture: str | None = None
    warning: str = ""
    strips: Sequence[Strip] = ()


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    cards: Sequence[Card] = ()


@dataclass(frozen=True)
class Page:
    """`shows` names what on the page is sensitive."""

    title: str
    sections: list[Section]
    shows: list[str] = field(default_factory=list)

    def html(self) -> str:
        return render("page.html", page=self)


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(version=__version__, **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolkit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"cell": _cell, "data_url": _data_url}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "–" if value is None else f"{value:,}" if type(value) is int else str(value)


def embedded(picture: Image.Image | Array, side: int) -> str:
    """A picture as a data URL, no larger than `side` pixels."""
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    image.thumbnail((side, side), reducing_gap=1.0)
    image.save(file := io.BytesIO(), "JPEG", quality=80 if side > 200 else 60, optimize=True)
    return _data_url(file.getvalue(), "image/jpeg")


def _data_url(data: bytes | str, kind: str) -> str:
    raw = data.encode() if isinstance(data, str) else data
    return f"data:{kind};base64,{base64.b64encode(raw).decode()}"
