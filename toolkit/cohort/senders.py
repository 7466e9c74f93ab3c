"""Who sent the packs behind some slides, for the record of a run."""

from collections import Counter
from collections.abc import Iterable

from toolkit.cohort.collection import SlideEntry


def senders(entries: Iterable[SlideEntry]) -> list[dict[str, object]]:
    """For each pack: its site, id and slides, the key that signed it, and its listed owner."""
    counts = Counter(entry.pack for entry in entries if entry.pack)
    return [
        {
            "site": pack.site,
            "pack": pack.id,
            "slides": count,
            "key": pack.signature and pack.signature.key,
            "signer": pack.signature and pack.signature.signer,
        }
        for pack, count in sorted(counts.items(), key=lambda item: (item[0].site, item[0].id))
    ]
