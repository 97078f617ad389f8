"""Joining the decisions of several people, or of several sittings."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from frcnn.labelling.table import Decision, Mend, read_decisions


def agreed_mends(paths: Sequence[Path]) -> tuple[list[Mend], list[str]]:
    """The accepted mends, each once, and a message for each suspect on which two files differ."""
    by_suspect: dict[Hashable, dict[Path, list[Decision]]] = defaultdict(lambda: defaultdict(list))
    for path in dict.fromkeys(paths):
        for decision in read_decisions(path):
            by_suspect[decision.suspect][path].append(decision)
    mends = []
    conflicts = []
    for by_file in by_suspect.values():
        # One file may have several rows for a place, since labels can be exactly alike.
        first, *others = sorted(by_file.values(), key=len, reverse=True)
        effects = set(map(_effect, first))
        if other := next((row for rows in others for row in rows if _effect(row) not in effects), None):
            conflicts.append(f"{first[0].where} and {other.where} disagree")
        else:
            mends += [decision.mend for decision in first if decision.mend]
    return mends, conflicts


def _effect(decision: Decision) -> Hashable:
    if not (mend := decision.mend):
        return None
    return mend.kind, mend.new_name.casefold(), None if mend.new_box is None else tuple(mend.new_box.round(1))
