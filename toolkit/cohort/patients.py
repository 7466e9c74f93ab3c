"""Who is the same patient. Any source that puts two slides together is believed."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.cohort.folds import Indices
from toolkit.tables.ids import patient_key, site_key


@dataclass(frozen=True, slots=True)
class Claim:
    """One source's id for a patient. `site` is the hospital whose numbering it is in, if known."""

    source: str
    patient: str
    site: str | None = None
    #: Ids from one table are in one numbering, whatever its site column says.
    table: str | None = None

    @property
    def key(self) -> str:
        return patient_key(self.patient)


def linked(*keys: Sequence[Hashable | None]) -> Indices:
    """Number the groups that share any of these keys, directly or through others.

    Groups are numbered in the order of their first members.
    """
    # scipy's connected components take a hundred times as long, all of it in their import.
    parent = list(range(len(keys[0])))

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    for column in keys:
        first: dict[Hashable, int] = {}
        for at, key in enumerate(column):
            if key is not None and (other := first.setdefault(key, at)) != at:
                low, high = sorted((root(at), root(other)))
                parent[high] = low
    return np.unique([root(at) for at in range(len(parent))], return_inverse=True)[1]


def group_patients(claims: Sequence[Sequence[Claim]], *also: Sequence[Hashable | None]) -> Indices:
    """Number the patients of samples, each of which has its claims in order of authority.

    One id is one patient, unless separate tables or packs place it at different hospitals.
    Samples that share a key in `also` have one patient too.
    """
    named = [own[0] if own else None for own in claims]
    siteless = {claim.key for claim in named if claim and not claim.site}
    by_name = [
        claim and (claim.key, "" if claim.key in siteless else site_key(claim.site or ""))
        for claim in named
    ]
    by_source: dict[str, list[Hashable | None]] = {}
    for at, own in enumerate(claims):
        for claim in own:
            if claim.source not in by_source:
                by_source[claim.source] = [None] * len(claims)
            by_source[claim.source][at] = claim.key, claim.table or site_key(claim.site or "")
    return linked(by_name, *by_source.values(), *also)
