"""Which GPU a worker process may open. No torch is imported."""

import os


def gpu_environment(device: str) -> dict[str, str]:
    """Variables that hold a child process to `--device`. cuCIM takes the first GPU that it sees."""
    if device in ("auto", "cuda"):
        return {}
    index, visible = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not index.isdecimal():
        return {"CUDA_VISIBLE_DEVICES": ""}
    if visible is not None:  # the index counts within the scheduler's own list
        index = "".join(visible.split(",")[int(index) :][:1])
    return {"CUDA_VISIBLE_DEVICES": index}
