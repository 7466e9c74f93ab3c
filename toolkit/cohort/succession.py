"""Which of a site's packs replaces which. A pack has no date, and lists those it replaces."""

from collections.abc import Collection

from formats.errors import Refused
from formats.pack import Provenance
from toolkit.tables.ids import spelling_key

#: A pack, and the ids of its slides without the site.
Sent = tuple[Provenance, Collection[str]]


def same_site(a: Provenance, b: Provenance) -> bool:
    return spelling_key(a.site) == spelling_key(b.site)


def share_slides(a: Sent, b: Sent) -> bool:
    return same_site(a[0], b[0]) and not set(a[1]).isdisjoint(b[1])


def replaces(new: Sent, old: Sent) -> bool:
    """A pack that tells its order is also newer than any that does not, which release 1 wrote."""
    if not same_site(new[0], old[0]) or new[0].id == old[0].id:
        return False
    if old[0].id in new[0].replaces:
        return True
    return new[0].tells_order and not old[0].tells_order and share_slides(new, old)


def unknown_order(first: object, second: object, remedy: str) -> Refused:
    return Refused(
        f"{first} and {second} share slides, and nothing tells which is the newer, so slides that "
        f"were withdrawn could come back. {remedy}"
    )
