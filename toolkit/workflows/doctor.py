"""`doctor`: whether this machine can do the job, with a remedy for each fault."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from formats.errors import SlideError
from toolkit.batch.cpus import cpu_count
from toolkit.batch.isolation import Workers
from toolkit.paths import StrPath
from toolkit.slides.options import ReaderName

_REINSTALL = 'Reinstall the toolkit: `pip install --force-reinstall ".[cucim]"`.'


@dataclass(frozen=True)
class Finding:
    """A `note` costs speed or a choice. A `fault` stops the main job."""

    level: Literal["ok", "note", "fault"]
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.level:6}{self.subject:11}{self.text}"


def doctor(out: StrPath = ".") -> list[Finding]:
    """Check the readers, GPU, CPU, weights, and write access to the folder `out`."""
    writable = [_write_access("output", Path(out)), _write_access("TMPDIR", None)]
    readers = list(_readers()) if writable[1].level == "ok" else []
    return [*readers, *_hardware(), _weights(), *writable]


def _readers() -> Iterator[Finding]:
    """Each reader reads a small synthetic slide, in a worker, as it would in `tile`."""
    from toolkit.slides.synthetic import draw_slide, write_slide

    names: tuple[ReaderName, ...] = ("tifffile", "openslide", "cucim")
    with tempfile.TemporaryDirectory() as folder, Workers(1) as workers:
        write_slide(path := Path(folder, "synthetic.tif"), draw_slide(512, seed=0), 0.5)
        for name in names:
            try:
                workers.call(_read_a_tile, path, name)
                yield Finding("ok", name, "reads a test slide")
            except SlideError as error:
                optional = name == "cucim"
                yield Finding("note" if optional else "fault", name, f"{error} {_REINSTALL}")


def _read_a_tile(path: Path, reader: ReaderName) -> None:
    from toolkit.slides.readers.choose import open_slide
    from toolkit.slides.slide import Box

    slide = open_slide(path, reader)
    slide.read(slide.level_for(1), Box(144, 144, 224, 224))


def _hardware() -> Iterator[Finding]:
    import torch

    from toolkit.batch.devices import GPU_REMEDY
    from toolkit.embedding.frozen import has_bf16_instructions

    cpu = f"{cpu_count()} usable cores, {torch.backends.cpu.get_cpu_capability()}"
    if has_bf16_instructions():
        yield Finding("ok", "CPU", f"{cpu}, bf16")
    else:
        remedy = "Nodes with AVX-512 bf16 or AMX embed about twice as fast."
        yield Finding("note", "CPU", f"{cpu}, no bf16. {remedy}")
    if gpus := [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]:
        yield Finding("ok", "GPU", ", ".join(gpus))
    elif torch.version.cuda:
        remedy = f"The driver must support CUDA {torch.version.cuda}. {GPU_REMEDY}"
        yield Finding("note", "GPU", f"None is visible. {remedy}")
    else:
        yield Finding("note", "GPU", "This torch has no CUDA. For a GPU, use the GPU image.")


def _weights() -> Finding:
    from huggingface_hub import constants

    from toolkit.embedding.hub import TIMM_WEIGHTS, cached_file
    from toolkit.embedding.presets import PRESETS

    if cached_file(PRESETS["resnet50-trunc"].repository, TIMM_WEIGHTS):
        return Finding("ok", "weights", "resnet50-trunc is at hand, and needs no network")
    return Finding(
        "fault" if constants.HF_HUB_OFFLINE else "note",
        "weights",
        f"resnet50-trunc is not in {constants.HF_HUB_CACHE}. Run `toolkit fetch` where there is a "
        "network, and point HF_HOME at that cache.",
    )


def _write_access(subject: str, folder: Path | None) -> Finding:
    try:
        folder = folder or Path(tempfile.gettempdir())
        existing = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        with tempfile.TemporaryFile(dir=existing):
            return Finding("ok", subject, f"{folder.absolute()} is writable")
    except OSError as error:
        remedy = (
            "Name a folder that this user may write, with --out."
            if subject == "output"
            else "Set TMPDIR to a writable folder, or start Docker with --tmpfs /tmp."
        )
        return Finding(
            "fault", subject, f"{folder or 'It'} is not writable ({error.strerror}). {remedy}"
        )
