"""Model files from the Hugging Face Hub. The cache comes first, so offline nodes never wait."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from itertools import product
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # the client it uses

from formats.errors import Refused

constants.HF_HUB_DISABLE_TELEMETRY = True

TIMM_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TIMM_CONFIG, CLIP_CONFIG = "config.json", "open_clip_config.json"
TRANSFORMERS_WEIGHTS = (*TIMM_WEIGHTS, "model.safetensors.index.json")
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"


class NoSuchFile(Refused):
    """The repository is there, and the file is not."""


def shards_of(weights: Path) -> list[str]:
    """The names of the files that an index lists, or else the file's own."""
    if weights.suffix != ".json":
        return [weights.name]
    return sorted({Path(n).name for n in json.loads(weights.read_bytes())["weight_map"].values()})


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """From the user's cache, or from the read-only one that a container image brings."""
    repository, _, revision = repository.partition("@")
    for cache, name in product([None, os.environ.get("TOOLKIT_BUNDLED_WEIGHTS")], names):
        found = try_to_load_from_cache(repository, name, cache, revision or None)
        if isinstance(found, str):
            return Path(found)
    return None


def hub_file(repository: str, names: Sequence[str]) -> Path:
    """The first of `names` that a repository has."""
    with explain_download_errors(repository):
        if cached := cached_file(repository, names):
            return cached
        repository, _, revision = repository.partition("@")
        for name in names:
            try:
                return Path(hf_hub_download(repository, name, revision=revision or None))
            except errors.RemoteEntryNotFoundError:
                continue
            except errors.LocalEntryNotFoundError as error:  # a mirror's 404 has no error code
                if getattr(getattr(error.__cause__, "response", None), "status_code", 0) != 404:
                    raise
    raise NoSuchFile(
        f"{repository} has no {' or '.join(names)}. Check its name, and choose a model in the "
        "format of timm, transformers or open_clip."
    )


@contextmanager
def explain_download_errors(model: str) -> Iterator[None]:
    """The advice names no command, as `fetch`, `embed`, `train` and `predict` all download."""
    model = model.partition("@")[0]
    try:
        yield
    except errors.GatedRepoError as error:
        raise Refused(
            f"The weights of {model} are gated. Accept their terms at "
            f"https://huggingface.co/{model}, set HF_TOKEN to your access token, and rerun."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Refused(
            f"The Hub has no model {model} that you may read. Check the name, and for a "
            "private or gated model set HF_TOKEN."
        ) from error
    except (OSError, httpx.HTTPError, HTTPException) as error:
        raise Refused(
            f"{model} is not in the cache and could not be downloaded ({error!s:.200}). "
            "Check the network and the free disk space, and try again. If this machine is offline, "
            "set HF_HOME to a cache that was filled on one that is online. A gated model also "
            "needs HF_TOKEN."
        ) from error
