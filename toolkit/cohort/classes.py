"""Renaming classes, and checking that all sources mean the same thing by their names."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from unicodedata import normalize

from formats.errors import Refused, listed
from toolkit.cohort.patients import linked
from toolkit.tables.ids import spelling_key, without_decimals
from toolkit.tables.options import Renames, parse_pairs
from toolkit.tables.outcomes import NO_WORDS, YES_WORDS
from toolkit.tables.reading import BLANKS


def as_in_tables(label: str) -> str:
    return without_decimals(normalize("NFC", label))


def class_renames(label_map: Renames, labels: Collection[str]) -> dict[str, str]:
    """The new name of each of `labels` that `label_map` names. One that names none is refused."""
    renames: dict[str, str] = {}
    by_spelling: defaultdict[str, list[str]] = defaultdict(list)
    for label in labels:
        by_spelling[as_in_tables(label)].append(label)
    for old, new in parse_pairs(label_map, "--label-map", "OLD=NEW").items():
        if as_in_tables(old) not in by_spelling:
            by_key = {spelling_key(label): label for label in labels}
            close = difflib.get_close_matches(spelling_key(old), by_key, 1)
            hint = (
                f"Did you mean {by_key[close[0]]!r}?" if close else "Correct it, or leave it out."
            )
            raise Refused(
                f"--label-map names the class {old!r}, and the labels are "
                f"{listed(sorted(labels), 20) or 'not given'}. {hint}"
            )
        if new and new in BLANKS:
            raise Refused(
                f"--label-map would make a class {new!r}, which tables read as no value. To leave "
                f"the class out, write --label-map '{old}='."
            )
        renames |= dict.fromkeys(by_spelling[as_in_tables(old)], as_in_tables(new))
    return renames


def check_spellings(labels: Iterable[str]) -> None:
    """Refuse classes that differ only in how they were typed."""
    spellings: defaultdict[str, set[str]] = defaultdict(set)
    for label in set(labels):
        spellings[spelling_key(label)].add(label)
    yes, no = (
        {s for word in words for s in spellings.get(word, ())} for words in (YES_WORDS, NO_WORDS)
    )
    synonyms = [yes] if len(yes) > 1 and len(no) > 1 else []
    for first, *others in map(sorted, [*spellings.values(), *synonyms]):
        if others:
            raise Refused(
                f"One class is spelt in several ways: {first!r} and {others[0]!r}. "
                f"Correct it, or pass --label-map '{others[0]}={first}'."
            )


def check_sources_agree(labels: Sequence[tuple[str, str, str]]) -> None:
    """Refuse (site, source, label) rows whose classes differ in case or do not overlap."""
    pairs = sorted({(source, label) for _, source, label in labels})
    classes = sorted({label for _, label in pairs})
    if len({source for source, _ in pairs}) < 2:
        return
    if len({label.casefold() for label in classes}) < len(classes):
        cause = "Some class names differ only in case"
    elif linked(*zip(*pairs, strict=True)).any():
        cause = "Some inputs share no class with the others"
    else:
        return
    counts = Counter((label, site) for site, _, label in labels)
    sites = sorted({site for _, site in counts})
    rows = [["class", *sites], *([c, *(str(counts[c, s]) for s in sites)] for c in classes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    raise Refused(f"{cause}:\n{table}\nRename classes with --label-map OLD=NEW.")
