import pytest

from formats.errors import Refused
from toolkit.tables.scales import read_mpp_table


def test_a_scale_table_as_a_spreadsheet_saves_it(tmp_path):
    path = tmp_path / "scales.csv"
    path.write_text("\ufeffSlide ID;MPP\r\n007.svs; 0,25 \r\n;\r\nb;0,5\r\n", encoding="utf-8")
    assert read_mpp_table(path, ["007", "b"]) == {"007": 0.25, "b": 0.5}
    path.write_text("slide_id,mpp\nD:\\scans\\b.svs,0.5\n7.0,0.25\n")
    assert read_mpp_table(path, ["7", "b"]) == {"7": 0.25, "b": 0.5}
    path.write_text("slide_id,mpp\nb,0.5\n7,0.25\n")
    with pytest.raises(Refused, match="leading zeros"):
        read_mpp_table(path, ["007", "b"])
    path.write_text("slide_id,mpp\na,0.25\na.svs,0.5\n")
    with pytest.raises(Refused, match="two different scales"):
        read_mpp_table(path, ["a"])
