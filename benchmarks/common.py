"""What the benchmarks share: their folders, and timing a whole process."""

import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

SCRATCH = Path(os.environ.get("TOOLKIT_BENCH_DIR", Path(__file__).parent / "scratch"))


def data_folder() -> Path:
    if "TOOLKIT_TEST_DATA" not in os.environ:
        sys.exit("Set TOOLKIT_TEST_DATA to the folder of real slides: see docs/speed.md.")
    return Path(os.environ["TOOLKIT_TEST_DATA"])


def fresh(name: str) -> Path:
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    return SCRATCH / name


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str


def measure(*command: object) -> Measured:
    """Wall time, CPU time, and the peak of the resident memory summed over the process tree."""
    os.sync()
    before, start, peak = os.times(), time.perf_counter(), [0]
    process = subprocess.Popen(
        [str(part) for part in command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )

    def watch() -> None:
        while process.returncode is None:
            peak[0] = max(peak[0], _resident_bytes(process.pid))
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    output, errors = process.communicate()
    seconds, after = time.perf_counter() - start, os.times()
    if process.returncode:
        sys.exit(f"{command} failed:\n{errors[-3000:]}")
    return Measured(seconds, sum(after[2:4]) - sum(before[2:4]), peak[0] / 1e9, output)


def toolkit(*arguments: object) -> Measured:
    return measure(sys.executable, "-m", "toolkit", *arguments)


def tiles_in(dataset: Path) -> int:
    from formats.dataset import Dataset

    return sum(record.n_tiles for record in Dataset(dataset).records.values())


def evict(path: Path) -> None:
    """Drop a file from the page cache."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _resident_bytes(pid: int | str) -> int:
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    return own + sum(_resident_bytes(child) for child in " ".join(lists).split())
