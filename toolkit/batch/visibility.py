"""Which GPU a worker process may open. No torch is imported."""

import os


def gpu_environment(device: str) -> dict[str, str]:
    """Variables that hold a child process to `--device`. cuCIM takes the first GPU that it sees."""
    if device in ("auto", "cuda"):
        return {}
    index, visible = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not index.isdecimal():
        return {"CUDA_VISIBLE_DEVICES": ""}
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": index}
    allowed = visible.split(",")  # the index counts within the scheduler's own list
    return {"CUDA_VISIBLE_DEVICES": allowed[int(index)] if int(index) < len(allowed) else ""}
