"""What a pack or a packed run gives away, field by field, for whoever approves its sending."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from formats import envelope
from formats.errors import listed
from formats.model import ModelFile
from formats.pack import Entry, Index, Pack
from formats.recipe import Recipe, settings
from formats.run import PackedModel
from formats.signatures import Signature
from toolkit.packs.pseudonyms import REAL_IDS

_PACK_TENSORS = {"prototypes", "counts", "spread", "exemplars", "index"}
_ROLES = {"time": "follow-up time"}
_VALUES_SHOWN = 12


def columns(index: Index) -> list[str]:
    """The name of everything that a pack has about single slides."""
    ids = "real id" if index.key_id == REAL_IDS else "pseudonym"
    own = {"case_id": f"its patient's {ids}", "label": "its label", "site": "its own site"}
    names = [f"its {ids}"]
    names += [text for name, text in own.items() if any(getattr(e, name) for e in index.slides)]
    names += [f"the {_column(key)}" for key in _value_keys(index)]
    if any(entry.exemplar_rows for entry in index.slides):
        names.append("single tiles' features")
    return [*names, "its tile count and its bag, and nothing else"]


def of_pack(pack: Pack) -> dict[str, str]:
    index, slides = pack.index, pack.index.slides
    counts, patients = pack.envelope.tensors["counts"], {e.case_id for e in slides} - {None}
    fields = {
        "Protection": _protection(pack.envelope.encrypted, pack.provenance.signature),
        "Sender": f"The name {index.site!r}.",
        "Slide ids": f"{len(slides):,}. {_ids(index, [e.slide_id for e in slides])}",
        "Patient ids": f"{len(patients):,}. {_ids(index, sorted(map(str, patients)))} "
        "They show which slides are one patient's."
        if patients
        else "None.",
        "Labels": _cells(entry.label for entry in slides),
    }
    for key in _value_keys(index):
        name = _column(key)
        fields[name[0].upper() + name[1:]] = _cells(entry.values.get(key) for entry in slides)
    fields |= {
        "Each slide's own site": _cells(entry.site for entry in slides),
        "Tile counts": f"Each slide's size: {_span([e.n_tiles for e in slides])} tiles.",
        "Tissue": f"No pictures. {len(counts):,} prototypes, each the average of "
        f"{index.recipe.dim} image features over {_span(counts)} tiles, with that count and their "
        "spread. They reflect the tissue, the stain and the scanner, and whoever has a slide can "
        "recognise it.",
        "Single tiles": f"The features of {exemplars:,} single tiles, which no average hides."
        if (exemplars := sum(entry.exemplar_rows for entry in slides))
        else "None.",
    }
    if marked := sum(entry.encoder_saw for entry in slides):
        fields["Marks"] = f"{marked:,} slides are marked as having been used to adapt the encoder."
    made_with = {name: " and ".join(values) for name, values in index.made_with.items()}
    return fields | {
        "Settings": _settings(index.recipe, made_with),
        "Bookkeeping": "Checksums, a name for the key that does not reveal it, and the numbers of "
        f"this pack and of {len(index.replaces)} earlier ones that it replaces.",
        "Anything else": _rest(_unknown_parts(pack)),
        "In sum": "Personal data with real ids."
        if index.key_id == REAL_IDS
        else "Pseudonymous personal data. It is not anonymous.",
    }


def of_model(model: ModelFile, packed: PackedModel) -> dict[str, str]:
    seen = {name: a for name, a in model.weights.items() if "seen" in name.split(".")}
    slides = sum(len(array) for name, array in seen.items() if name.endswith("seen"))
    weights = {name: array for name, array in model.weights.items() if name not in seen}
    parts = Counter[str]()
    for name, array in weights.items():
        parts[name.partition(".")[0]] += array.size
    card = msgspec.json.decode(model.document or b"{}")
    described = {n: v for n, v in card.items() if n not in ("format", "recipe", "settings") and v}
    return {
        "Protection": _protection(packed.encrypted, packed.signature),
        "Sender": f"The name {packed.site!r}." if packed.site else "Not named.",
        "What it predicts": f"Names and figures for the whole cohort: {_in_words(described)}.",
        "Weights": f"Numbers that were fitted to the training data: {_pairs(parts)}. A model can "
        "reveal something of what it learnt from.",
        "Training slides": f"A fingerprint of each of {slides:,} slides, without ids or labels. "
        "Whoever has a slide can tell whether the model learnt from it."
        if slides
        else "None.",
        "Patient ids": f"HASHES of {len(model.patients):,} ids, from which the ids can be guessed. "
        "This is a run's own file: send what `toolkit pack` makes of it."
        if model.patients
        else "None.",
        "Settings": _settings(model.metadata.recipe, model.metadata.settings),
        "Anything else": _rest([]),
    }


def _protection(encrypted: bool, signature: Signature | None) -> str:
    secrecy = "Encrypted with age." if encrypted else "NOT encrypted: whoever has it can read it."
    if signature is None:
        return f"{secrecy} Not signed."
    if signature.signer:
        return f"{secrecy} Signed by {signature.signer}, with the key {signature.key}."
    return f"{secrecy} Signed with the key {signature.key or '?'}, whose owner was not checked."


def _ids(index: Index, ids: list[str]) -> str:
    if all(name.startswith(("slide-", "patient-")) for name in ids) and index.key_id != REAL_IDS:
        return f"Pseudonyms, such as {ids[0]}. Only the sender's key leads back to the real ids."
    return f"REAL ids, such as {listed(ids, 3)}."


def _value_keys(index: Index) -> list[str]:
    return sorted({key for entry in index.slides for key in entry.values})


def _column(key: str) -> str:
    role, _, name = key.partition(":")
    return f"{_ROLES.get(role, role)} column {name!r}"


def _cells(cells: Iterable[str | None]) -> str:
    counts = Counter(cell for cell in cells if cell is not None)
    if not counts:
        return "None."
    start = f"For {counts.total():,} slides"
    if len(counts) > _VALUES_SHOWN:
        try:
            return f"{start}: exact numbers, {_span(list(map(float, counts)))}."
        except ValueError:
            start += f", {len(counts):,} different texts. Check that they identify no one"
    shown = (f"{cell} ({count:,})" for cell, count in sorted(counts.items()))
    return f"{start}: {listed(shown, _VALUES_SHOWN)}."


def _span(numbers: Any) -> str:
    return f"{np.min(numbers):,.10g} to {np.max(numbers):,.10g}" if len(numbers) else "no"


def _settings(recipe: Recipe, more: Mapping[str, object]) -> str:
    fields = {name: v for name, v in {**settings(recipe), **more}.items() if v not in (None, [])}
    return f"How it was made, the same for all slides: {_pairs(fields)}."


def _pairs(fields: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items())


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_in_words(inner)}" for name, inner in value.items())
    if not isinstance(value, list):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    if value and isinstance(value[0], list):
        return f"(a curve of {len(value)} points)"
    return f"({'; '.join(map(_in_words, value))})"


def _unknown_parts(pack: Pack) -> list[str]:
    """A reader skips what it does not know, and an approval must not."""
    found = pack.envelope
    names = {*found.places} - _PACK_TENSORS - {envelope.CHECKSUM, envelope.SIGNATURE}
    names |= found.metadata.keys() - {"format"}
    members = msgspec.json.decode(found.tensors["index"].data, type=dict[str, msgspec.Raw])
    names |= members.keys() - set(Index.__struct_fields__)
    for entry in msgspec.json.decode(members["slides"], type=list[msgspec.Raw]):
        names |= msgspec.json.decode(entry).keys() - set(Entry.__struct_fields__)
    return sorted(names)


def _rest(unknown: list[str]) -> str:
    if unknown:
        return f"UNKNOWN to this release, so do not approve it unseen: {listed(unknown)}."
    return "Nothing: no other column, pictures, positions on a slide, or time of packing."
