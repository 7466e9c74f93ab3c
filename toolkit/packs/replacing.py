"""What a merge does to the inputs that its dataset holds already: each stays, or is replaced."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from formats.errors import Refused
from formats.inputs import Input, link_to_input
from formats.pack import Provenance
from formats.paths import follow_link
from formats.records import signature
from toolkit.cohort import succession
from toolkit.cohort.collection import SlideEntry

PRUNE = "Give every input that it should hold, with --prune."


def inputs_of(entries: Sequence[SlideEntry], stamps: Mapping[Path, str], out: Path) -> list[Input]:
    slides: dict[tuple[Path, Provenance | None], dict[str, str]] = {}
    for entry in entries:
        own = slides.setdefault((entry.origin, entry.pack), {})
        own[entry.record.slide_id] = signature(entry.record)
    return [
        Input(path=link_to_input(origin, out), stamp=stamps.get(origin), pack=pack, slides=own)
        for (origin, pack), own in slides.items()
    ]


def reconcile(
    held: Sequence[Input], given: Sequence[Input], out: Path, *, prune: bool
) -> tuple[list[Input], list[Input]]:
    """The held inputs that stay, and the given ones with all that each has replaced here."""
    staying, given = [], list(given)
    for old in held:
        for new in given:
            if new.pack and old.pack and succession.replaces(_sent(old), _sent(new)):
                raise Refused(
                    f"{_name(new, out)} is older than the pack of {old.pack.site} that {out} "
                    "holds, and could bring back slides that were withdrawn. Give the newer "
                    "pack. To go back all the same, merge into another --out."
                )
        successors = [at for at, new in enumerate(given) if _succeeds(new, old)]
        if prune and not successors:
            successors = [at for at, new in enumerate(given) if _share_slides(new, old)]
        for at in successors:
            given[at] = _remembering(given[at], old)
        if successors or prune:
            continue
        for new in given:
            if _share_slides(new, old):
                names = _name(new, out), f"{_name(old, out)}, which {out} holds,"
                raise succession.unknown_order(*names, PRUNE)
        reused = any(new.path == old.path for new in given)  # by another site's pack
        staying.append(replace(old, path=None) if reused else old)
    return staying, given


def names(inputs: Sequence[Input], out: Path) -> list[str]:
    return list(dict.fromkeys(e.pack.site if e.pack else _name(e, out) for e in inputs))


def _succeeds(new: Input, old: Input) -> bool:
    same_path = new.path is not None and new.path == old.path
    if same_path and old.stamp is None:
        return True
    if not (new.pack and old.pack):
        return old.slides.items() <= new.slides.items()  # a dataset that has moved
    if not succession.same_site(new.pack, old.pack):
        return False
    if new.pack.id == old.pack.id or succession.replaces(_sent(new), _sent(old)):
        return True
    if new.pack.tells_order and old.pack.tells_order:
        return same_path and not _share_slides(new, old)
    return same_path or old.slides.keys() <= new.slides.keys()


def _remembering(new: Input, old: Input) -> Input:
    """So that a pack which was replaced here is known as older, whatever the packs tell."""
    if not (new.pack and old.pack and succession.same_site(new.pack, old.pack)):
        return new
    replaced = {*new.pack.replaces, *old.pack.replaces, old.pack.id} - {new.pack.id}
    return replace(new, pack=replace(new.pack, replaces=tuple(sorted(replaced))))


def _share_slides(a: Input, b: Input) -> bool:
    if a.pack and b.pack:
        return succession.share_slides(_sent(a), _sent(b))
    return not a.slides.keys().isdisjoint(b.slides)


def _sent(each: Input) -> succession.Sent:
    assert each.pack
    return each.pack, [name.partition("/")[2] for name in each.slides]


def _name(each: Input, out: Path) -> str:
    return str(follow_link(out, each.path)) if each.path else f"the input with {min(each.slides)}"
