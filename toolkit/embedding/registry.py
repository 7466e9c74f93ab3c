"""From an encoder's name to the encoder. No name leads to random weights or to remote code."""

import json
import logging
import pickle
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from formats.errors import Refused
from toolkit.embedding import from_timm, hub
from toolkit.embedding.encoder import Encoder
from toolkit.embedding.from_module import MODULE
from toolkit.embedding.presets import ALIASES, BY_REPOSITORY, PRESETS, Preset

log = logging.getLogger(__name__)

LOCAL = "local"  # what a folder's encoder is called in a dataset: paths must not travel
_DAMAGE = (
    *(RuntimeError, ValueError, KeyError, TypeError, OSError, EOFError),
    *(SafetensorError, pickle.UnpicklingError),
)


@dataclass(frozen=True)
class Format:
    """A folder has this format if its `config` has one of `keys`.

    `module` has a `from_folder`, and is imported only then. `extras` are files that may be missing.
    """

    module: str
    config: str
    keys: tuple[str, ...]
    weights: tuple[str, ...]
    extras: tuple[str, ...] = ()

    def load(self, name: str, folder: Path, preset: Preset) -> Encoder:
        loader = pkgutil.resolve_name(f"toolkit.embedding.{self.module}:from_folder")
        encoder: Encoder = loader(name, folder, preset)
        return encoder


FORMATS = (
    Format("from_open_clip", hub.CLIP_CONFIG, ("model_cfg",), hub.CLIP_WEIGHTS),
    Format("from_timm", hub.TIMM_CONFIG, ("architecture",), hub.TIMM_WEIGHTS),
    Format(
        "from_transformers",
        hub.TIMM_CONFIG,
        ("model_type",),
        hub.TRANSFORMERS_WEIGHTS,
        (hub.PROCESSOR, hub.PREPROCESSOR),
    ),
)


def load_encoder(name: str) -> Encoder:
    """A named encoder, `timm:NAME`, `open_clip:NAME/TAG`, `hf-hub:ORG/NAME`, or a folder.

    `NAME@PATH` is a named encoder with its weights in a file or folder. Weights are fetched once.
    """
    try:
        return _load(name).with_remembered_hash()
    except _DAMAGE as error:
        raise Refused(
            f"The encoder {name} cannot be loaded ({error!s:.300}). Check its name, and that "
            "its weights are whole and belong to its configuration."
        ) from error


def _load(name: str) -> Encoder:
    short, at, path = name.partition("@")
    spelled = ALIASES.get(short.lower(), short)
    scheme, _, rest = (spelled + at + path).partition(":")
    if scheme == "hf-hub":
        spelled = BY_REPOSITORY.get(rest.lower(), spelled)
    if spelled.lower() in PRESETS:
        return _from_preset(spelled.lower(), Path(path) if path else None)
    if scheme in SCHEMES:
        return SCHEMES[scheme](name, rest)
    if Path(name).is_dir():
        return _format_of(Path(name), name).load(LOCAL, Path(name), Preset())
    if name == LOCAL:
        raise Refused(
            "The encoder came from a local folder. Say where that is now, with --encoder."
        )
    if name == MODULE:
        raise Refused("The encoder was a torch module. From Python, pass it again as `encoder`.")
    raise Refused(
        f"There is no encoder {name}. Choose a name from `toolkit encoders`, timm:NAME, "
        "open_clip:NAME/TAG, hf-hub:ORG/NAME, or a folder."
    )


def _from_preset(name: str, path: Path | None) -> Encoder:
    preset = PRESETS[name]
    if path and not path.exists():
        raise Refused(f"{path} does not exist. After the @, give the weights of {name}.")
    if not preset.architecture:
        if path and not path.is_dir():
            raise Refused(f"{path} is not a folder. Give the one with the config.json of {name}.")
        folder = path or _download(preset.repository, extras=False)
        return _format_of(folder, path or name).load(name, folder, preset)
    names = preset.files or hub.TIMM_WEIGHTS
    if path and path.is_dir():
        if not (found := [path / file for file in names if (path / file).is_file()]):
            raise Refused(f"{path} has no {' or '.join(names)}. Give the weights of {name}.")
        path = found[0]
    return from_timm.from_preset(name, preset, path or hub.hub_file(preset.repository, names))


def _from_open_clip(name: str, rest: str) -> Encoder:
    from toolkit.embedding import from_open_clip

    return from_open_clip.from_tag(name, *rest.partition("/")[::2])


def _from_hub(name: str, repository: str) -> Encoder:
    named = {p.repository.lower(): short for short, p in reversed(PRESETS.items()) if p.statistics}
    short = named.get(repository.partition("@")[0].lower())
    folder = _download(repository, extras=True)
    found = _format_of(folder, repository)
    if short and found.module == "from_transformers":  # a preset at another revision
        return found.load(name, folder, PRESETS[short])
    if short:
        log.warning(
            f"{name} is prepared as its config.json says, which may not be how its authors do it. "
            f"For new datasets, use --encoder {short}."
        )
    return found.load(name, folder, Preset())


SCHEMES: dict[str, Callable[[str, str], Encoder]] = {
    "timm": from_timm.from_name,
    "open_clip": _from_open_clip,
    "hf-hub": _from_hub,
}


def _download(repository: str, *, extras: bool) -> Path:
    """The cache's folder, with the files that the repository's format needs."""
    configs = list(dict.fromkeys(each.config for each in FORMATS))
    found = _format_of(hub.hub_file(repository, configs).parent, repository)
    weights = hub.hub_file(repository, found.weights)  # may bring a newer revision
    for name in (found.config, *hub.shards_of(weights)):
        hub.hub_file(repository, [name])
    # Once one is cached, asking for those that do not exist would fail on an offline node.
    for name in found.extras if extras and not hub.cached_file(repository, found.extras) else ():
        with suppress(hub.NoSuchFile):
            hub.hub_file(repository, [name])
    return weights.parent


def _format_of(folder: Path, source: object) -> Format:
    for each in FORMATS:
        config = folder / each.config
        if config.is_file() and set(each.keys) & set(json.loads(config.read_bytes())):
            return each
    raise Refused(
        f"{source} is not a timm model, a transformers model ({hub.TIMM_CONFIG}) or an open_clip "
        f"model ({hub.CLIP_CONFIG}). Look for a version of it in one of these formats, or build "
        "it in Python and pass the module to `toolkit.embed`."
    )
