"""From files, folders and tables to slides. A slide may be several files, or share one."""

import itertools
import logging
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from formats.errors import Refused, StorageError
from formats.paths import map_at
from toolkit.batch.inputs import (
    SLIDE_SUFFIXES,
    find_files,
    first_bytes,
    is_broken_link,
    is_table,
    place_of,
    refuse_shared_ids,
    slide_id,
)
from toolkit.slides.dicom_series import Series, find_series, is_dicom
from toolkit.slides.files import SlideFiles

log = logging.getLogger(__name__)

_MAY_HOLD_SCENES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".scn", ".qptiff")


def discover(inputs: Sequence[Path], known: Container[str] = ()) -> list[SlideFiles]:
    """`known` holds an earlier run's ids, which name the series and scenes that are offline now."""
    if tables := list(filter(is_table, inputs)):
        from toolkit.slides.listed import apply_lists, read_lists

        lists, present, missing = read_lists(tables)
        inputs = [path for path in inputs if path not in tables] + present
    paths = find_files(inputs, SLIDE_SUFFIXES, by_content=is_dicom)
    slides, layered = _group_files(paths, inputs, known)
    if tables:
        slides += [SlideFiles(slide_id(path.name), (path,)) for path in missing]
        slides = apply_lists(slides, lists)
    found = map_at(place_of(paths), lambda slide: list(_scenes(slide, known, layered)), slides)
    scenes = list(itertools.chain.from_iterable(found))
    if inputs and not scenes:
        raise Refused(
            f"{inputs[0]} holds DICOM files, but no whole-slide image of tissue. Check the path."
        )
    refuse_shared_ids((slide.slide_id, slide.files[0]) for slide in scenes)
    return scenes


def _group_files(
    paths: Sequence[Path], inputs: Sequence[Path], known: Container[str]
) -> tuple[list[SlideFiles], set[tuple[Path, ...]]]:
    """The slides that files make up, and the files of each DICOM series that may hold scenes."""
    place = place_of(paths)
    dicom = dict.fromkeys(itertools.compress(paths, map_at(place, is_dicom, paths)))
    slides = [
        SlideFiles(slide_id(path.name), (path, *_companions(path)))
        for path in paths
        if path not in dicom
    ]
    parts = {part for slide in slides for part in slide.files[1:]}
    slides = [slide for slide in slides if slide.files[0] not in parts]
    series = _slide_series(find_series(list(dicom)), inputs)
    series = _offline_series(series, known)
    lost_folders = [slide for slide in slides if _is_lost_folder(slide.files[0])]
    slides = [slide for slide in slides if slide not in lost_folders]
    named = [SlideFiles(each.name, each.files) for each in series] + lost_folders
    slides += _disambiguate(named, {slide.slide_id for slide in slides})
    return slides, {each.files for each in series if each.may_hold_scenes}


def _companions(path: Path) -> list[Path]:
    """The files that hold a slide's pixels, or its label, beside the one that names it."""
    if path.suffix.lower() == ".mrxs":
        folder = path.with_suffix("")
        return [folder] if is_broken_link(folder) else sorted(folder.glob("*"))
    if path.suffix.lower() in (".vms", ".vmu"):
        lines = first_bytes(path, 1 << 20).decode(errors="replace").splitlines()
        named = {path.parent / line.partition("=")[2].strip() for line in lines if "File" in line}
        return sorted(file for file in named if is_broken_link(file) or file.is_file())
    return []


def _is_lost_folder(path: Path) -> bool:
    return not path.name.lower().endswith(SLIDE_SUFFIXES) and is_broken_link(path)


def _slide_series(found: list[Series], inputs: Sequence[Path]) -> list[Series]:
    """Reports, annotations and indexes are passed over, unless they were asked for by name.

    A series that has a label but no tissue has lost its levels, so it stays, and fails.
    """
    asked = {path.absolute() for path in inputs}
    with_tissue = {series.folder for series in found if series.is_slide}
    kept: list[Series] = []
    passed: list[Path] = []
    for series in found:
        lost = any(i.is_slide for i in series.instances) and series.folder not in with_tissue
        if series.is_slide or lost or (len(asked) == 1 and asked.intersection(series.files)):
            kept.append(series)
        else:
            passed += series.files
    if passed:
        log.info(f"{len(passed)} DICOM files hold no scan of tissue, such as {passed[0]}.")
    return kept


def _offline_series(found: list[Series], known: Container[str]) -> list[Series]:
    """Dangling links cannot say which series they belong to, but an earlier run can."""
    online = {series.folder for series in found if not is_broken_link(series.files[0])}
    folders: dict[Path, list[Series]] = {}
    for series in found:
        folders.setdefault(series.folder, []).append(series)
    result = []
    for folder, group in folders.items():
        names = ("_".join(folder.parts[-depth:]) for depth in range(len(folder.parts), 0, -1))
        if folder not in online and (name := next((n for n in names if n in known), None)):
            group = [Series(name, folder, tuple(i for each in group for i in each.instances))]
        result += group
    return result


def _disambiguate(slides: list[SlideFiles], taken: set[str]) -> list[SlideFiles]:
    """Exports reuse names such as DICOM and IM0, so ids that collide get their folders' names."""
    folders = []
    for slide in slides:
        parts = list(slide.files[0].parent.parts[1:])
        folders.append(
            parts[:-1] if len(slide.files) > 1 and parts[-1:] == [slide.slide_id] else parts
        )
    ids = [slide.slide_id for slide in slides]
    while True:
        counts = Counter([*ids, *taken])
        clashing = [at for at, name in enumerate(ids) if counts[name] > 1 and folders[at]]
        if not clashing:
            return [replace(slide, slide_id=name) for slide, name in zip(slides, ids, strict=True)]
        for at in clashing:
            ids[at] = f"{folders[at].pop()}_{ids[at]}"


def _scenes(
    slide: SlideFiles, known: Container[str], layered: set[tuple[Path, ...]]
) -> Iterator[SlideFiles]:
    """The largest scene has the file's id, and the others add `_scene2` and so on."""
    yield slide
    count = _count_scenes(slide.files, slide.files in layered)
    for scene in itertools.count(1):
        name = f"{slide.slide_id}_scene{scene + 1}"
        exists = scene < count if count else name in known
        if not exists:
            return
        yield replace(slide, slide_id=name, scene=scene, scene_of=slide.slide_id)


def _count_scenes(files: tuple[Path, ...], is_layered_series: bool) -> int | None:
    try:
        if is_layered_series:
            from toolkit.slides.readers.dicom import dicom_scenes

            return len(dicom_scenes(files))
        if files[0].suffix.lower() == ".czi":
            from toolkit.slides.readers.zeiss import count_czi_scenes

            return count_czi_scenes(files[0])
        if not files[0].name.lower().endswith(_MAY_HOLD_SCENES):
            return None if is_broken_link(files[0]) else 1
        from toolkit.slides.readers.tiff import count_scenes

        return count_scenes(files[0])
    except StorageError:
        raise
    except Exception:  # an unreadable file fails later, alone and with its cause
        return None
