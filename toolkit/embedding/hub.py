"""Model files from the Hugging Face Hub. The cache comes first, so offline nodes never wait."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from formats.errors import Refused

constants.HF_HUB_DISABLE_TELEMETRY = True

TIMM_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TIMM_CONFIG, CLIP_CONFIG = "config.json", "open_clip_config.json"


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
    try:
        if cached := cached_file(repository, names):
            return cached
        repository, _, revision = repository.partition("@")
        for name in names:
            try:
                return Path(hf_hub_download(repository, name, revision=revision or None))
            except errors.RemoteEntryNotFoundError:
                continue
    except errors.GatedRepoError as error:
        raise Refused(
            f"The weights of {repository} are gated. Accept their terms at "
            f"https://huggingface.co/{repository}, set HF_TOKEN to your access token, and rerun."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Refused(
            f"The Hub has no model {repository} that you may read. Check the name, and for a "
            "private or gated model set HF_TOKEN."
        ) from error
    except OSError as error:
        raise Refused(
            f"{repository} is not in the cache and cannot be fetched ({error!s:.200}). Run "
            "`toolkit fetch ENCODER` where there is a network, and point HF_HOME at that cache. "
            "A gated model also needs HF_TOKEN."
        ) from error
    raise Refused(
        f"{repository} has no {' or '.join(names)}. Choose a model in timm's or open_clip's format."
    )
