"""From an encoder's name to the encoder. No name leads to random weights or to remote code."""

import json
import pickle
from pathlib import Path

from safetensors import SafetensorError

from formats.errors import Refused
from toolkit.embedding import from_timm
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.hub import CLIP_CONFIG, CLIP_WEIGHTS, TIMM_CONFIG, TIMM_WEIGHTS, hub_file
from toolkit.embedding.presets import ALIASES, PRESETS

LOCAL = "local"  # what a folder's encoder is called in a dataset: paths must not travel
_BY_REPOSITORY = {p.repository.lower(): name for name, p in PRESETS.items() if p.arguments}


def load_encoder(name: str) -> Encoder:
    """A named encoder, `timm:NAME`, `open_clip:NAME/TAG`, `hf-hub:ORG/NAME`, or a folder.

    `NAME@FILE` is a named timm encoder with its weights in a file. Weights are fetched once.
    """
    try:
        return _load(name)
    except (RuntimeError, ValueError, KeyError, SafetensorError, pickle.UnpicklingError) as error:
        raise Refused(
            f"The encoder {name} cannot be loaded ({error!s:.300}). Check its name, and that "
            "its weights are whole and belong to its configuration."
        ) from error


def _load(name: str) -> Encoder:
    spelled = ALIASES.get(name.lower(), name)
    scheme, _, rest = spelled.partition(":")
    if scheme == "hf-hub":
        spelled = _BY_REPOSITORY.get(rest.lower(), spelled)
    short, _, file = spelled.partition("@")
    if preset := PRESETS.get(short := short.lower()):
        if file and not Path(file).is_file():
            raise Refused(f"{file} is not a file. After the @, give the weights of {short}.")
        weights = Path(file) if file else hub_file(preset.repository, TIMM_WEIGHTS)
        return from_timm.from_preset(short, preset, weights)
    if scheme == "timm":
        return from_timm.from_name(name, rest)
    if scheme == "open_clip":
        from toolkit.embedding import from_open_clip

        return from_open_clip.from_tag(name, *rest.partition("/")[::2])
    if scheme == "hf-hub":
        config = hub_file(rest, (CLIP_CONFIG, TIMM_CONFIG))
        _check_config(config, rest)
        hub_file(rest, CLIP_WEIGHTS if config.name == CLIP_CONFIG else TIMM_WEIGHTS)
        return _from_folder(name, config.parent)
    if Path(name).is_dir():
        return _from_folder(LOCAL, Path(name))
    if name == LOCAL:
        raise Refused(
            "The encoder came from a local folder. Say where that is now, with --encoder."
        )
    raise Refused(
        f"There is no encoder {name}. Choose {', '.join([*PRESETS, *ALIASES])}, timm:NAME, "
        "open_clip:NAME/TAG, hf-hub:ORG/NAME, or a folder."
    )


def _from_folder(name: str, folder: Path) -> Encoder:
    if (folder / CLIP_CONFIG).exists():
        from toolkit.embedding import from_open_clip

        return from_open_clip.from_folder(name, folder)
    _check_config(folder / TIMM_CONFIG, folder)
    return from_timm.from_folder(name, folder)


def _check_config(config: Path, source: object) -> None:
    if not config.exists() or not {"architecture", "model_cfg"} & set(
        json.loads(config.read_bytes())
    ):
        raise Refused(
            f"{source} is not a timm model (config.json) or an open_clip model ({CLIP_CONFIG}). "
            "Other formats are not loaded: look for a timm version of this model."
        )
