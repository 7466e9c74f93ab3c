"""What this toolkit, TRIDENT and STAMP call the same encoder."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class EncoderNames:
    """An encoder's names. None means that the tool has no such encoder."""

    width: int
    ours: str
    trident: str | None
    stamp: str | None
    others: tuple[str, ...] = ()
    stamp_width: int | None = None  # where STAMP keeps the leading class token alone


ENCODERS = (
    EncoderNames(1024, "resnet50-trunc", "resnet50", None),
    EncoderNames(2048, "resnet50", None, None),
    EncoderNames(1024, "uni", "uni_v1", "uni", ("mahmood-uni",)),
    EncoderNames(1536, "uni2-h", "uni_v2", "uni2"),
    EncoderNames(1536, "prov-gigapath", "gigapath", "gigapath"),
    EncoderNames(1536, "h-optimus-0", "hoptimus0", "h-optimus-0", ("h-optimus",)),
    EncoderNames(1536, "h-optimus-1", "hoptimus1", "h-optimus-1"),
    EncoderNames(2560, "virchow", "virchow", "virchow-full"),
    EncoderNames(1280, "virchow-cls", None, "virchow"),
    EncoderNames(2560, "virchow2", "virchow2", "virchow2", stamp_width=1280),
    EncoderNames(1280, "virchow2-cls", "virchow2-cls", "virchow2"),
    EncoderNames(512, "conch", "conch_v1", "conch", ("mahmood-conch",)),
    EncoderNames(768, "conch-1.5", "conch_v15", "conch1_5"),
    EncoderNames(768, "phikon", "phikon", None, ("hf-hub:owkin/phikon",)),
    EncoderNames(1024, "phikon-v2", "phikon_v2", None, ("hf-hub:owkin/phikon-v2",)),
    # TRIDENT's command line gives Midnight's class token alone, and its Python API either form.
    EncoderNames(3072, "midnight", None, None, ("midnight12k", "hf-hub:kaiko-ai/midnight")),
    EncoderNames(1536, "midnight-cls", "midnight12k", None),
    EncoderNames(384, "lunit-vits8", "lunit-vits8", None, ("lunit",)),
    EncoderNames(384, "kaiko-vits16", "kaiko-vits16", None),
    EncoderNames(384, "kaiko-vits8", "kaiko-vits8", None),
    EncoderNames(768, "kaiko-vitb16", "kaiko-vitb16", None),
    EncoderNames(768, "kaiko-vitb8", "kaiko-vitb8", None),
    EncoderNames(1024, "kaiko-vitl14", "kaiko-vitl14", None),
    EncoderNames(768, "h0-mini", "h0-mini", None),
    EncoderNames(1024, "gpfm", "gpfm", None),
    EncoderNames(1536, "openmidnight", "openmidnight", None),
    EncoderNames(384, "gigapath-flash", "gigapath-flash", None),
    EncoderNames(1024, "digepath", "digepath", None),
    EncoderNames(1024, "mstar", None, "mstar"),
    EncoderNames(1024, "reddino", None, "red-dino"),
)
# TRIDENT's `ctranspath` has CHIEF's weights. STAMP's is another entry, so that name is ambiguous.
_CHIEF = "chief-ctranspath"

# STAMP adds a hash of its own code to a name, and version 1 put its version in front.
_STAMP_PREFIX = re.compile(r"^STAMP-extract-.*_(?=xiyuewang-|mahmood-)")
_STAMP_HASH = re.compile(r"(-[0-9a-f]{8})+$")
# STAMP takes `<name>-<anything>` for one of its own encoders.
_STAMP_STEMS = {names.stamp for names in ENCODERS if names.stamp} | {
    *("ctranspath", _CHIEF, "dino-bloom", "musk", "plip", "ticon", "empty"),
    *("keep", "kronos", "kronos2"),
}


def without_stamp_version(name: str) -> str:
    return _STAMP_HASH.sub("", _STAMP_PREFIX.sub("", name))


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]", "", without_stamp_version(name).lower())


def find_encoder(name: str, width: int) -> EncoderNames | None:
    """The encoder that any of the tools calls so. The width tells namesakes apart."""
    spelling = _spelling(name)
    namesakes = _BY_SPELLING.get(spelling, [])
    return next((n for n in namesakes if n.width == width), namesakes[0] if namesakes else None)


def _index() -> dict[str, list[EncoderNames]]:
    index: dict[str, list[EncoderNames]] = {}
    for names in ENCODERS:
        for name in filter(None, (names.ours, names.trident, names.stamp, *names.others)):
            index.setdefault(_spelling(name), []).append(names)
    return index


_BY_SPELLING = _index()


def common_name(name: str, width: int) -> str:
    """One name for an encoder, whichever tool, or version of it, wrote the file."""
    names = find_encoder(name, width)
    return names.ours if names else without_stamp_version(name)


def trident_name(name: str, width: int) -> str:
    names = find_encoder(name, width)
    if names is None:
        return "ctranspath" if _spelling(name) == _spelling(_CHIEF) else _folder_name(name)
    # Our whole ResNet-50 must not pass for TRIDENT's, which ends a stage earlier.
    return names.trident or f"{names.ours}_{width}d"


def stamp_name(name: str, width: int) -> tuple[str, int]:
    """STAMP's name for the encoder, and how many of the leading features it expects."""
    names = find_encoder(name, width)
    if names and names.stamp:
        if names.stamp_width and names.width == width:
            return names.stamp, names.stamp_width
        return names.stamp, width
    name = _folder_name(names.ours if names else name)
    if (stem := without_stamp_version(name).lower()) in _STAMP_STEMS:
        return stem, width
    # `uni-finetuned` must not pass for `uni`, nor lose an ending that looks like a hash.
    misread = re.search(r"-[0-9a-fA-F]{6,}$", name) or any(
        stem.startswith(f"{known}-") for known in _STAMP_STEMS
    )
    return name.replace("-", "_") if misread else name, width


def _folder_name(name: str) -> str:
    return re.sub(r"^\.|[^\w.-]", "_", name) or "unnamed"
