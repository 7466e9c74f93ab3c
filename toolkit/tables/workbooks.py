"""What a workbook's author sees, where that differs from what it holds."""

import io
import os
import re
import zipfile

from formats.errors import Refused
from formats.paths import as_path
from toolkit.tables.options import TableSource
from toolkit.tables.reading import is_workbook

_HIDDEN_ROW = re.compile(
    rb'<(\w+:)?row [^>]*hidden="(1|true)"|<table:table-row [^>]*visibility="(coll|fil)'
)


def refuse_hidden_rows(source: TableSource) -> None:
    """A filter may hide the very patients whom its author means to hold back."""
    if not isinstance(source, str | os.PathLike) or not is_workbook(path := as_path(source)):
        return
    if not zipfile.is_zipfile(data := io.BytesIO(path.read_bytes())):
        raise Refused(
            f"{source} is in Excel's old format, where hidden rows cannot be told from the rest. "
            "Save it as .xlsx."
        )
    with zipfile.ZipFile(data) as book:
        sheets = [n for n in book.namelist() if re.match(r"xl/worksheets/[^/]+$|content.xml", n)]
        if any(_HIDDEN_ROW.search(book.read(name)) for name in sheets):
            raise Refused(
                f"{source} has hidden or filtered rows, and it is unclear whether their slides "
                "should be sent. Show the rows, or delete them."
            )
