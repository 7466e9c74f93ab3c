import sys

import pytest

from formats.errors import Refused
from toolkit.batch.inputs import find_files


def test_a_name_that_the_locale_cannot_open_is_refused_with_the_remedy(tmp_path, monkeypatch):
    (slide := tmp_path / "Müller-1.tif").touch()
    assert find_files([tmp_path], (".tif",)) == [slide]
    monkeypatch.setattr(sys, "getfilesystemencoding", lambda: "ascii")
    with pytest.raises(Refused, match=r"Müller-1.*PYTHONUTF8=1"):
        find_files([tmp_path], (".tif",))
