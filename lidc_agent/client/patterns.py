"""Samples from file patterns: a match, or a set of paired reads, for each."""

import os
import re
from collections.abc import Callable, Collection, Sequence

from lidc_agent.apps.params import find_param
from lidc_agent.apps.values import quote
from lidc_agent.client.globs import MAGIC, Globs, natural
from lidc_agent.client.mates import Mate, are_paired, check_partners, find_mates
from lidc_agent.client.sample import Sample, name_problem, refuse, stem
from lidc_agent.errors import UsageError, suggestion
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.offer import FILE_TYPES, Offer

# One parameter's files, by sample.
_Table = dict[str, tuple[str, ...]]


def read_patterns(
    each: Sequence[str], offer: Offer, given: Collection[str], warn: Callable[[str], None]
) -> list[Sample]:
    matches = _matches([_split(value, offer) for value in each], offer, given)
    # As in `runs/*/reads.fq`, where it is the folder that names a sample, even if only one matches.
    by_folder = all(MAGIC.search(os.path.dirname(one)) and "*" not in os.path.basename(one) for one in each)
    tables = {}
    for key, paths in matches.items():
        kind = offer.params[key].type
        mates = {} if kind == "dir" else find_mates(paths)
        plain = {path: mate for path, mate in mates.items() if mate.mark[-1] in "Rr"}
        if kind == "files" and are_paired(mates):
            check_partners(mates)
            if single := [path for path in paths if path not in mates]:
                warn(f"files that are not of a pair run by themselves: {len(single):,}, such as {single[0]}")
        elif all(list(map(stem, other)) == list(map(stem, paths)) for other in matches.values()):
            # No partner is in another pattern, so a mark is a part of the name.
            mates = plain if kind == "files" else {}
        if kind == "file" and are_paired(plain):
            warn(
                f"the matches for {key!r} look like paired reads, but it takes one file, so each runs by itself"
            )
        tables[key] = _table(paths, mates, kind == "files", by_folder)
    return _joined(tables)


def _split(value: str, offer: Offer) -> tuple[str | None, str]:
    if not (found := re.fullmatch(r"(\w+)=(.*)", value, re.S)):
        if not MAGIC.search(value):
            raise UsageError(
                f"--each: there is no file {quote(value)}; give a sheet, or a pattern such as 'reads/*.fa'"
            )
        return None, value
    keys = _file_keys(offer)
    if (key := find_param(offer, found[1])) not in keys:
        raise UsageError(
            f"--each: {offer} has no file parameter {quote(found[1])}; it has {', '.join(keys) or 'none'}."
            f"{suggestion(found[1], keys)}".rstrip(".")
        )
    return key, found[2]


def _file_keys(offer: Offer) -> list[str]:
    return [key for key, param in offer.params.items() if param.type in FILE_TYPES]


def _matches(
    patterns: list[tuple[str | None, str]], offer: Offer, given: Collection[str]
) -> dict[str, list[str]]:
    taken = {find_param(offer, name) for name in given} | {key for key, _ in patterns}
    free = [key for key in _file_keys(offer) if key not in taken]
    needed = [key for key in free if not offer.params[key].optional]
    globs, found = Globs(os.getcwd()), dict[str, set[str]]()
    for key, pattern in patterns:
        if not key and len(patterns) == 1 and [offer.params[k].type for k in needed] == ["file", "file"]:
            mates = find_mates(paths := globs.matches(pattern))
            if are_paired(mates):
                check_partners(mates)
                refuse(
                    [
                        f"{path} is not one of a pair; narrow the pattern"
                        for path in paths
                        if path not in mates
                    ]
                )
                return {
                    k: [p for p in paths if mates[p].number == n] for k, n in zip(needed, "12", strict=True)
                }
        if not key and len(needed) != 1:
            ways = " or ".join(quote(f"{k}={pattern}") for k in needed or free or _file_keys(offer))
            fix = f"write {ways}" if ways else f"{offer} takes no files, so use a sheet"
            raise UsageError(f"--each {quote(pattern)} does not say which parameter it is for; {fix}")
        key = key or needed[0]
        found.setdefault(key, set()).update(globs.matches(pattern, offer.params[key].type == "dir"))
    return {key: sorted(paths, key=natural) for key, paths in found.items()}


def _table(paths: list[str], mates: dict[str, Mate], together: bool, by_folder: bool) -> _Table:
    groups: dict[object, list[str]] = {}
    for path in paths:
        groups.setdefault(mates[path].lanes if together and path in mates else path, []).append(path)
    if len(groups) > MAX_SAMPLES:
        raise UsageError(
            f"--each matches {len(groups):,} samples, and the limit is {MAX_SAMPLES:,}; narrow the pattern"
        )
    firsts = [group[0] for group in groups.values()]
    names = [mates[path].sample if path in mates else stem(path) for path in firsts]
    folders = [os.path.dirname(path) for path in firsts]
    if (
        len(set(names)) == 1
        and len(set(folders)) == len(folders)
        and (len(names) > 1 or by_folder or not names[0])
    ):
        names = _differences(folders)
    elif len(set(names)) < len(names):
        names = [mates[path].pair if path in mates else stem(path) for path in firsts]
    taken: dict[str, str] = {}
    refuse(
        [
            f"{path}: {problem}; rename it, or name the samples in a sheet"
            for name, path in zip(names, firsts, strict=True)
            if (problem := name_problem(name, path, taken))
        ]
    )
    return dict(zip(names, map(tuple, groups.values()), strict=True))


def _differences(folders: list[str]) -> list[str]:
    """What is left of each without the start and the end that all share."""
    parts = [folder.split("/") for folder in folders]
    start = min(_shared(parts), min(map(len, parts)) - 1)
    end = _shared([one[:start:-1] for one in parts])
    return ["-".join(one[start : len(one) - end]) for one in parts]


def _shared(lists: list[list[str]]) -> int:
    alike = [len(set(items)) == 1 for items in zip(*lists, strict=False)]
    return [*alike, False].index(False)


def _joined(tables: dict[str, _Table]) -> list[Sample]:
    examples = {name: paths[0] for table in tables.values() for name, paths in table.items()}
    refuse(
        [
            f"sample {name} has {path} and no match for {key!r}; add the file, or pair the files in a sheet"
            for name, path in examples.items()
            for key, table in tables.items()
            if name not in table
        ]
    )
    return [
        Sample(name, f"sample {name}", {key: table[name] for key, table in tables.items()}, {})
        for name in examples
    ]
