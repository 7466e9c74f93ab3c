"""Several collections as one, without packs that were replaced or ids that clash."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from formats.errors import Refused
from formats.pack import KEY_ID, Provenance
from formats.recipe import join
from toolkit.cohort import succession
from toolkit.cohort.collection import Collection, SlideEntry
from toolkit.cohort.fingerprints import Fingerprints
from toolkit.tables.ids import spelling_key

log = logging.getLogger(__name__)


def combine(parts: dict[str, Collection], *, assume_compatible: bool) -> Collection:
    """Named collections as one. A slide that is in several of them is still listed each time."""
    if len({part.kind for part in parts.values()}) > 1:
        raise Refused(f"{', '.join(parts)} mix features and bags. Cluster the features first.")
    recipes = {name: part.recipe for name, part in parts.items()}
    recipe = join(recipes, assume_compatible=assume_compatible)
    entries = [entry for part in parts.values() for entry in part.entries]
    if len(parts) > 1:
        entries = _without_replaced_packs(_without_clashing_ids(parts))
    whole = Collection(next(iter(parts.values())).kind, recipe, entries)
    if all(part.min_tiles == whole.min_tiles for part in parts.values()):
        return whole
    return whole.with_min_tiles(whole.min_tiles)


def check_one_key_a_site(entries: Sequence[SlideEntry]) -> None:
    """Under two keys a patient has two pseudonyms, and could be both learnt from and scored."""
    packs: dict[str, dict[tuple[Path, object], SlideEntry]] = {}
    for entry in entries:
        if entry.pack_site:
            source = entry.origin, entry.record.details.get(KEY_ID)
            packs.setdefault(spelling_key(entry.pack_site), {}).setdefault(source, entry)
    for sources in packs.values():
        site = next(iter(sources.values())).pack_site
        names = " and ".join(dict.fromkeys(str(origin) for origin, _ in sources))
        keys = Counter(key for _, key in sources)
        if len(keys.keys() - {None}) > 1:
            raise Refused(
                f"{names} come from the site {site}, and were packed with different keys (or one "
                "with real ids), so a patient in both would have two ids. Ask that site to pack "
                "them again with one `--key FILE`. Two hospitals need different `--site` names."
            )
        if len(sources) > 1 and None in keys:
            log.warning(
                f"{names} come from the site {site}, and an older pack does not say which key it "
                "has. Ask that site whether it used one key: if not, have it pack them again."
            )


def _without_replaced_packs(entries: list[SlideEntry]) -> list[SlideEntry]:
    """Beside its successor, an older pack would bring back the slides that were withdrawn."""
    slides: dict[tuple[Provenance, Path], set[str]] = {}
    for entry in entries:
        if entry.pack:
            slides.setdefault((entry.pack, entry.origin), set()).add(entry.bare_id)
    replaced, unsettled = set(), []
    for a, b in itertools.permutations(slides, 2):
        new, old = (a[0], slides[a]), (b[0], slides[b])
        if succession.replaces(new, old):
            replaced.add(b)
            log.warning(
                f"{a[1]} replaces the pack of {b[0].site} in {b[1]}, which is left out with "
                f"{len(slides[b] - slides[a]):,} slides that the newer one does not have."
            )
        elif a[0].tells_order and a[0].id != b[0].id and succession.share_slides(new, old):
            unsettled.append((a, b))
    for a, b in unsettled:
        if replaced.isdisjoint((a, b)):
            raise succession.unknown_order(a[1], b[1], "Leave the older one out.")
    return [entry for entry in entries if (entry.pack, entry.origin) not in replaced]


def _without_clashing_ids(parts: dict[str, Collection]) -> list[SlideEntry]:
    """Refuse two different slides with one id. A usable slide stands for one that is not."""
    first: dict[str, SlideEntry] = {}
    entries = [entry for part in parts.values() for entry in part.entries]
    for entry in sorted(entries, key=lambda entry: entry.record.status != "ok"):
        slide_id = entry.record.slide_id
        other = first.setdefault(slide_id, entry)
        if other is entry or entry.record.status != "ok":
            continue
        if Fingerprints.of([other.fingerprint, entry.fingerprint]).earlier_twins()[1] < 0:
            names = [
                n for n, part in parts.items() if other in part.entries or entry in part.entries
            ]
            raise Refused(
                f"{' and '.join(names)} each have a slide {slide_id}, and the two "
                "differ. If they are from two sites, pack each with its own `--site`, or give "
                "them to separate calls. Otherwise leave one out."
            )
    return [e for e in entries if e.record.status == "ok" or first[e.record.slide_id] is e]
