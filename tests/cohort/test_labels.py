from collections import Counter

import pytest

from formats.errors import Refused
from toolkit.cohort.resolver import resolve
from toolkit.cohort.samples import Sample, SampleSet
from toolkit.tables.labels import LabelTable
from toolkit.tables.matching import match_rows
from toolkit.tables.options import LabelOptions
from toolkit.tables.rows import LabelRow

BARCODE = "TCGA-B3-4103-01Z-00-DX1.76bba2e9-0a6d-460b-8ae8-c38a1109456e"


def read_labels(path, slides, options=None):
    options = options or LabelOptions()
    matches = match_rows(LabelTable.read(path, options), slides)
    return resolve([SampleSet([Sample(id=name) for name in slides], matches)], options)


def by_slide(cohort):
    return dict(zip(cohort.ids, cohort.rows, strict=True))


@pytest.fixture
def join(tmp_path):
    def join(text, slides, **options):
        (tmp_path / "labels.csv").write_text(text)
        return read_labels(tmp_path / "labels.csv", slides, LabelOptions(**options))

    return join


def test_both_kinds_of_unmatched_are_listed(join):
    found = join("slide_id,label,case_id,site\na,x,p,s\nb,,q,s\nz,y,r,s\n", ["a", "b", "c"])
    assert by_slide(found) == {"a": LabelRow("x", "p", "s")}
    assert (found.left_out["slides_without_label"], found.left_out["labels_without_slide"]) == (
        ["b", "c"],
        ["z"],
    )


@pytest.mark.parametrize(
    ("written", "slide"),
    [
        ("007.SVS", "007"),
        ("a.b.ome.tif", "a.b"),
        (r"D:\scans\a.ndpi", "a"),
        ("site/a", "site/a"),
        ("12.0", "12"),
        (BARCODE.split(".")[0], BARCODE),
    ],
)
def test_a_slide_is_found_however_the_table_names_it(join, written, slide):
    assert list(by_slide(join(f"slide_id,label\n{written},x\n", [slide, "other"]))) == [slide]


def test_stamp_tables_join_through_the_patient(join, tmp_path):
    (tmp_path / "slides.csv").write_text("PATIENT,FILENAME\n01,a.h5\n01,b.h5\n02,c.h5\n")
    found = join(
        "PATIENT,isMSIH\n01,MSI\n03,MSS\n",
        ["a", "b", "c"],
        label_column="isMSIH",
        slide_table=tmp_path / "slides.csv",
    )
    assert by_slide(found) == {"a": LabelRow("MSI", "01"), "b": LabelRow("MSI", "01")}
    assert found.left_out["labels_without_slide"] == ["03"]


def test_the_patient_comes_from_a_tcga_barcode(join):
    for text in (f"slide_id,label\n{BARCODE},x\n", "case_id,label\nTCGA-B3-4103,x\n"):
        assert by_slide(join(text, [BARCODE]))[BARCODE] == LabelRow("x", "TCGA-B3-4103", "B3")


def test_a_case_column_that_repeats_the_slide_does_not_split_a_patient(join):
    text = f"slide_id,case_id,label\n{BARCODE},{BARCODE},x\np7_a,p7_a,x\n"
    assert by_slide(join(text, [BARCODE]))[BARCODE].patient == "TCGA-B3-4103"
    assert by_slide(join(text, ["p7_a"], patient_pattern="(.*)_"))["p7_a"].patient == "p7"


def test_classes_are_renamed_and_dropped(join):
    text = "slide_id,label\na,1.0\nb,1\nc,2\n"
    found = join(text, ["a", "b", "c"], label_map=["1=tumour", "2="])
    assert by_slide(found) == {"a": LabelRow("tumour"), "b": LabelRow("tumour")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("slide_id,label\na,x\na.svs,y\n", "more than one label"),
        ("slide_id,label,case_id\na,x,p\na,x,q\n", "more than one patient"),
        ("slide_id,label\na,Tumor\n007,tumor\n", "--label-map"),
        ("slide_id,label\na,x\n7,y\n", "leading zeros"),
        ("slide_id,dx,class\na,x,y\n", "several columns"),
        ("slide_id,grade\na,1\n", "--label-column"),
        ("slide_id,label\na,\n", "is empty"),
        ("a,x\n007,y\n", "number the columns"),
        ("case_id,label\np,x\n", "--slide-table"),
        ("slide_id,label\nq,x\n", "none of the slides"),
    ],
)
def test_doubtful_labels_are_refused_with_the_cause(join, text, cause):
    with pytest.raises(Refused, match=cause):
        join(text, ["a", "007"])


@pytest.mark.parametrize(
    ("name", "options", "slide", "expected"),
    [
        ("clam-style-camelyon16.csv", {}, "normal_083", LabelRow("0", "patient_0")),
        ("HAM10000_metadata.csv", {}, "ISIC_0025030", LabelRow("bkl", "HAM_0000118")),
        (
            "camelyon16-reference.csv",
            {"slide_column": "1", "label_column": "2"},
            "test_001",
            LabelRow("Tumor"),
        ),
        (
            "camelyon17-stage_labels.csv",
            {"slide_column": "patient", "label_column": "stage", "patient_pattern": r"patient_\d+"},
            "patient_000_node_1",
            LabelRow("negative", "patient_000"),
        ),
        (
            "gdc_sample_sheet.tsv",
            {"label_column": "Project ID"},
            BARCODE,
            LabelRow("TCGA-KIRP", "TCGA-B3-4103", "B3"),
        ),
        (
            "liu.xlsx",
            {"label_column": "MSI Status"},
            "TCGA-2H-A9GF-01Z-00-DX1",
            LabelRow("MSI-L", "TCGA-2H-A9GF", "2H"),
        ),
        (
            "tcga-tumor-types.csv",
            {"slide_column": "Study Abbreviation", "label_column": "Study Name"},
            "ACC",
            LabelRow("Adrenocortical carcinoma"),
        ),
    ],
)
def test_real_tables(data, name, options, slide, expected):
    found = read_labels(data / "tables" / name, [slide], LabelOptions(**options))
    assert by_slide(found) == {slide: expected}


def test_the_gdc_sheet_labels_the_kidney_cohort(data):
    slides = [path.stem for path in (data / "tcga/kidney/pt_files").iterdir()]
    options = LabelOptions(label_column="Project ID")
    found = read_labels(data / "tables/gdc_sample_sheet.tsv", slides, options)
    counts = Counter(row.label for row in by_slide(found).values())
    assert counts == {"TCGA-KIRC": 498, "TCGA-KIRP": 289, "TCGA-KICH": 118}


def test_accents_and_spaces_match_however_they_were_typed(tmp_path):
    rows = "slide_id,label,case_id\nCaf\xe9\xa01,l\xe9sion,Zo\xeb\nb,le\u0301sion,Zoe\u0308\n"
    (path := tmp_path / "labels.csv").write_bytes(rows.encode())
    found = by_slide(read_labels(path, ["Cafe\u0301 1", "b"]))
    assert [(row.label, row.patient) for row in found.values()] == [("l\xe9sion", "Zo\xeb")] * 2
