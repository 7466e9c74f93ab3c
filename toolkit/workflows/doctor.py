"""`doctor`: whether this machine can do the job, with a remedy for each fault."""

import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from formats.errors import Refused, SlideError, StorageError
from formats.locks import sole_owner
from formats.paths import in_bucket
from toolkit.batch.cpus import cpu_count
from toolkit.batch.device_fault import DeviceFault
from toolkit.batch.isolation import Workers
from toolkit.paths import StrPath, as_path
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


def doctor(out: StrPath = ".", *, device: str = "auto") -> list[Finding]:
    """Check the readers, GPU, CPU, weights, and write access to the folder `out`.

    On the GPUs that `device` stands for, a ResNet's and a ViT's features are compared with plain
    torch's. On the CPU that is done only with `device="cpu"`.
    """
    output = as_path(out)
    access = _bucket_access(output) if in_bucket(output) else _write_access("output", output)
    writable = [access, _write_access("TMPDIR", None)]
    readers = list(_readers(device)) if writable[1].level == "ok" else []
    return [*readers, _cpu(), *_devices(device), _weights(), *writable]


def _readers(device: str) -> Iterator[Finding]:
    """Each reader reads a small synthetic slide, in a worker, as it would in `tile`."""
    from toolkit.slides.synthetic import draw_slide, write_slide

    names: tuple[ReaderName, ...] = ("tifffile", "openslide", "cucim")
    with tempfile.TemporaryDirectory() as folder, Workers(1, device=device) as workers:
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


def _cpu() -> Finding:
    import torch

    from toolkit.embedding.kernels.fallback import has_bf16_instructions

    cpu = f"{cpu_count()} usable cores, {torch.backends.cpu.get_cpu_capability()}"
    if has_bf16_instructions():
        return Finding("ok", "CPU", f"{cpu}, bf16")
    remedy = "Nodes with AVX-512 bf16 or AMX embed about twice as fast."
    return Finding("note", "CPU", f"{cpu}, no bf16. {remedy}")


def _devices(asked: str) -> Iterator[Finding]:
    import torch

    from toolkit.batch.devices import GPU_REMEDY, gpus_named, why_unusable

    problems = {gpu: why_unusable(gpu) for gpu in gpus_named(asked)}
    for gpu, problem in problems.items():
        if problem:  # `auto` goes on with the other GPUs, or the CPU
            yield Finding("note" if asked == "auto" else "fault", "GPU", problem)
        else:
            capability = ".".join(map(str, torch.cuda.get_device_capability(gpu)))
            name = torch.cuda.get_device_name(gpu)
            yield Finding("ok", "GPU", f"{gpu} is {name}, compute capability {capability}")
    if asked == "cpu" or None in problems.values():
        yield from _parity(asked)
    elif not problems and torch.version.cuda:
        remedy = f"The driver must support CUDA {torch.version.cuda}. {GPU_REMEDY}"
        yield Finding("note", "GPU", f"None is visible. {remedy}")
    elif not problems:
        yield Finding("note", "GPU", "This torch has no CUDA. For a GPU, see docs/gpu.md.")


def _parity(device: str) -> Iterator[Finding]:
    from toolkit.embedding import parity

    load = parity.CPU_LOAD if device == "cpu" else parity.GPU_LOAD
    remedy = "Do not use this device's features: embed with another --device."
    for name in load.small_encoders:
        reference = parity.Reference(parity.seeded_encoder(name), load)
        for precision in parity.PRECISIONS:
            try:
                found = reference.check(device, precision)
            except (Refused, DeviceFault) as error:
                yield Finding("fault", "parity", f"{name}: {error}")
                return
            if found.holds:
                yield Finding("ok", "parity", f"{name} in {found}")
            else:
                yield Finding("fault", "parity", f"{name} in {found}. {remedy}")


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


def _bucket_access(folder: Path) -> Finding:
    """Taking a lock is a conditional write and a delete, both of which the steps rely on."""
    try:
        with sole_owner(folder / f".doctor-{secrets.token_hex(4)}"):
            return Finding("ok", "output", f"{folder} is writable")
    except (Refused, StorageError) as error:
        return Finding("fault", "output", str(error))
