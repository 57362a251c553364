"""Makes samples from file patterns. Each match, or each set of paired reads, is one sample."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lidc_agent.apps.params import find_param
from lidc_agent.apps.values import quote
from lidc_agent.client.lake_patterns import LakeNames, is_pattern
from lidc_agent.client.samples.braces import explain, pair_ending, sheet_advice, stated_reads
from lidc_agent.client.samples.globs import MAGIC, Globs, natural
from lidc_agent.client.samples.mate_params import mate_params, mate_problem
from lidc_agent.client.samples.mates import Ambiguous, find_mates, find_partners, look_paired
from lidc_agent.client.samples.read_marks import Kind, Mark, find_marks
from lidc_agent.client.samples.sample import Sample, folder_stem, name_problem, refuse, stem
from lidc_agent.client.samples.unmarked_mates import find_false_mates, find_unmarked_mates
from lidc_agent.errors import Mistakes, UsageError, suggestion
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.offer import FILE_TYPES, Offer

# One parameter's files, by sample.
_Table = dict[str, tuple[str, ...]]


class _FilesAndNames(Globs):
    """Also expands patterns on `job:` and `lake:`, among names that have been listed beforehand."""

    def __init__(self, root: str, in_lake: LakeNames) -> None:
        super().__init__(root)
        self.in_lake = in_lake

    def matches(self, pattern: str, folders: bool = False) -> list[str]:
        if is_pattern(pattern):
            return self.in_lake.matches(pattern, folders)
        return super().matches(pattern, folders)

    def find(self, pattern: str, folders: bool = False) -> set[str]:
        return self.in_lake.find(pattern, folders) if is_pattern(pattern) else super().find(pattern, folders)


def read_patterns(
    each: Sequence[str], offer: Offer, given: Collection[str], warn: Callable[[str], None], in_lake: LakeNames
) -> list[Sample]:
    patterns: dict[str, list[str]] = {}
    for key, pattern in (_split(value, offer) for value in each):
        patterns.setdefault(key, []).append(pattern)
    by_folder = all(MAGIC.search(os.path.dirname(one)) and "*" not in os.path.basename(one) for one in each)
    grouper = _Grouper(offer, _FilesAndNames(os.getcwd(), in_lake), by_folder, warn)
    tables = {}
    if unkeyed := patterns.pop("", None):
        taken = {find_param(offer, name) for name in given} | patterns.keys()
        free = [key for key in _file_keys(offer) if key not in taken]
        if not (tables := grouper.split_pairs(unkeyed, free)):
            patterns[_only_key(unkeyed[0], offer, free)] = unkeyed
    samples = _joined(tables | grouper.tables(patterns))
    refuse([f"{one.place}: {problem}" for one in samples if (problem := mate_problem(offer, one.params))])
    return samples


def _split(value: str, offer: Offer) -> tuple[str, str]:
    """The parameter, which is empty if the user left it out, and the pattern."""
    if not (found := re.fullmatch(r"(\w+)=(.*)", value, re.S)):
        if not MAGIC.search(value):
            raise UsageError(
                f"--each: there is no file {quote(value)}; give a sheet, or a pattern such as 'reads/*.fa'"
            )
        return "", value
    keys = _file_keys(offer)
    key = find_param(offer, found[1])
    if key is None or key not in keys:
        raise UsageError(
            f"--each: {offer} has no file parameter {quote(found[1])}; it has {', '.join(keys) or 'none'}."
            f"{suggestion(found[1], keys)}".rstrip(".")
        )
    return key, found[2]


def _file_keys(offer: Offer) -> list[str]:
    return [key for key, param in offer.params.items() if param.type in FILE_TYPES]


def _only_key(pattern: str, offer: Offer, free: list[str]) -> str:
    needed = [key for key in free if not offer.params[key].optional]
    if len(needed) == 1:
        return needed[0]
    ways = " or ".join(quote(f"{key}={pattern}") for key in needed or free or _file_keys(offer))
    fix = f"write {ways}" if ways else f"{offer} takes no files, so use a sheet"
    missing = f"; {offer} still needs {' and '.join(map(repr, needed))}" if needed else ""
    raise UsageError(f"--each {quote(pattern)} does not say which parameter it is for; {fix}{missing}")


@dataclass(frozen=True)
class _Grouper:
    """Groups the files that the patterns match into samples, and names the samples."""

    offer: Offer
    globs: _FilesAndNames
    # As in `runs/*/reads.fq`, where it is the folder that names a sample, even if only one matches.
    by_folder: bool
    warn: Callable[[str], None]

    def split_pairs(self, patterns: list[str], free: list[str]) -> dict[str, _Table]:
        """Share pairs of reads between two parameters such as `r1` and `r2`, if those are all that is missing."""
        needed = {key for key in free if not self.offer.params[key].optional}
        paths = sorted({path for one in patterns for path in self.globs.find(one)}, key=natural)
        pairs = [pair for pair in mate_params(self.offer, paths) if needed <= set(pair) <= set(free)]
        if len(pairs) != 1 or not paths:
            return {}
        first, second = pairs[0]
        mates = self._mates("", patterns, most=2)
        if not _has_pairs(mates):
            return {}
        refuse(
            [
                f"{path} is read {mark.number} of its sample, and {self.offer} takes two; "
                f"give a pattern for each, as in --each '{first}=*_R1*' --each '{second}=*_R{mark.number}*'"
                for path, mark in mates.items()
                if mark.number > 2
            ]
        )
        if indexes := [path for path, mark in mates.items() if mark.kind is Kind.INDEX]:
            self.warn(f"warning: leaving out the index reads: {len(indexes):,}, such as {indexes[0]}")
        if second in needed:
            refuse(
                [f"{path} is not one of a pair; narrow the pattern" for path in paths if path not in mates]
            )
        _check_contents(paths, mates, (first, second), patterns)
        self._check_singles(paths, mates)
        join_lanes = all(self.offer.params[key].type == "files" for key in (first, second))
        reads = [path for path in paths if path not in mates or mates[path].kind is not Kind.INDEX]
        table = self._table(reads, mates, lambda mark: mark.lanes if join_lanes else mark.pair)
        return {
            key: {
                name: tuple(path for path in files if (mates[path].number if path in mates else 1) == number)
                for name, files in table.items()
            }
            for number, key in enumerate((first, second), 1)
        }

    def tables(self, patterns: dict[str, list[str]]) -> dict[str, _Table]:
        matches = {key: self._matches(key, some) for key, some in patterns.items()}
        tables = {}
        for key, paths in matches.items():
            kind = self.offer.params[key].type
            others = {k: found for k, found in matches.items() if k != key}
            if kind == "dir":
                tables[key] = self._table(paths, {}, None, folder_stem)
                continue
            if look_paired(paths):
                self._check_one_side(key, patterns[key], paths, others)
            marks = _marks_against(paths, list(others.values()))
            if not marks and kind == "files" and not self._is_one_side(key, paths, others):
                marks = self._mates(key, patterns[key])
                if _has_pairs(marks):
                    self._check_one_side(key, patterns[key], paths, others)
                _check_contents(paths, marks, (key, key), patterns[key])
                self._check_singles(paths, marks)
                if indexes := [path for path, mark in marks.items() if mark.kind is Kind.INDEX]:
                    self.warn(
                        f"warning: index reads, such as {indexes[0]}, come after their sample's other reads "
                        f"in {key!r}; to leave them out, put '_R' in the pattern"
                    )
            elif not marks and others:
                marks = _marks_beside(paths, list(others.values()))
            elif not marks and look_paired(paths):
                self.warn(
                    f"warning: the matches for {key!r} look like paired reads, but it takes one file, "
                    "so each runs by itself"
                )
            tables[key] = self._table(paths, marks, (lambda mark: mark.lanes) if kind == "files" else None)
        return tables

    def _matches(self, key: str, patterns: list[str]) -> list[str]:
        folders = bool(key) and self.offer.params[key].type == "dir"
        return sorted({path for one in patterns for path in self.globs.matches(one, folders)}, key=natural)

    def _is_one_side(self, key: str, paths: list[str], others: Collection[str]) -> bool:
        """Whether the mates of these files are for another parameter."""
        return any(
            key in pair and set(pair) - {key} <= set(others) for pair in mate_params(self.offer, paths)
        )

    def _check_one_side(
        self, key: str, patterns: list[str], paths: list[str], others: Collection[str]
    ) -> None:
        """Refuse pairs of reads for a parameter that takes only the first."""
        for first, second in mate_params(self.offer, paths):
            if key == first and second not in others:
                unkeyed = " ".join(f"--each {shlex.quote(pattern)}" for pattern in patterns)
                raise UsageError(
                    f"the matches for {first!r} hold both reads of a pair, and {self.offer} takes the second as "
                    f"{second!r}; give a pattern for each of the two, or write {unkeyed}"
                )

    def _mates(self, key: str, patterns: list[str], most: int | None = None) -> dict[str, Mark]:
        def attempt(some: list[str]) -> dict[str, Mark]:
            return find_mates(self._matches(key, some), stated_reads(some, self.globs))

        def works(some: list[str]) -> bool:
            try:
                return all(most is None or mark.number <= most for mark in attempt(some).values())
            except (Ambiguous, UsageError):
                return False

        try:
            return attempt(patterns)
        except Ambiguous as doubt:
            raise Mistakes(explain(doubt.readings, key, patterns, self.globs, works)) from None

    def _check_singles(self, paths: list[str], mates: dict[str, Mark]) -> None:
        singles = [path for path in paths if path not in mates] if _has_pairs(mates) else []
        pairs = {(os.path.dirname(path), mark.pair): path for path, mark in mates.items()}
        for path in singles:
            # The SRA's tools put the reads that have no mate in SRR123.fastq, beside SRR123_1 and SRR123_2.
            if mate := pairs.get((os.path.dirname(path), stem(path))):
                raise UsageError(
                    f"{path} has the same sample name as the pair with {mate}; to leave such files out, end the "
                    f"pattern with {quote(pair_ending(mate, mates[mate]))}, or else list the files in a sheet"
                )
        if singles:
            self.warn(
                f"warning: files that are not of a pair run by themselves: {len(singles):,}, such as {singles[0]}"
            )

    def _table(
        self,
        paths: list[str],
        marks: dict[str, Mark],
        shared: Callable[[Mark], str] | None,
        stem_of: Callable[[str], str] = stem,
    ) -> _Table:
        """Group files into samples. Marked files in one folder are one sample if `shared` gives the same for them."""
        by_group: dict[object, list[str]] = {}
        for path in paths:
            group = (os.path.dirname(path), shared(marks[path])) if shared and path in marks else path
            by_group.setdefault(group, []).append(path)
        if len(by_group) > MAX_SAMPLES:
            raise UsageError(
                f"--each matches {len(by_group):,} samples, and the limit is {MAX_SAMPLES:,}; narrow the pattern"
            )
        groups = [_in_step(files, marks) for files in by_group.values()]
        firsts = [group[0] for group in groups]
        names = [marks[path].sample if path in marks else stem_of(path) for path in firsts]
        folders = [os.path.dirname(path) for path in firsts]
        alike = len(set(names)) == 1 and len(set(folders)) == len(folders)
        earlier = [self.globs.in_lake.sample_of(path) for path in firsts]
        if all(earlier) and len(set(earlier)) == len(earlier):
            names = earlier
        elif alike and (len(names) > 1 or self.by_folder or not names[0]):
            names = _differences(folders)
        elif len(set(names)) < len(names):
            names = [marks[path].pair if path in marks else stem_of(path) for path in firsts]
        taken: dict[str, str] = {}
        refuse(
            [
                f"{path}: {problem}; narrow the pattern, rename the file, or name the samples in a sheet"
                for name, path in zip(names, firsts, strict=True)
                if (problem := name_problem(name, path, taken))
            ]
        )
        return dict(zip(names, groups, strict=True))


def _check_contents(
    paths: list[str], marks: dict[str, Mark], keys: tuple[str, str], patterns: list[str]
) -> None:
    if unmarked := find_unmarked_mates(paths, marks):
        doubt = f"{unmarked}, but their names do not say that they are a pair"
    elif false := find_false_mates(marks):
        doubt = f"{' and '.join(false)} begin with reads of different fragments, so they may not be a pair"
    else:
        return
    raise Mistakes(
        [
            doubt,
            f"if they are, write a sheet with the header sample,{','.join(keys)} and a row for each pair, "
            "and give it to --each",
            sheet_advice(keys[0], patterns),
        ]
    )


def _has_pairs(mates: dict[str, Mark]) -> bool:
    return len({mark.number for mark in mates.values() if mark.kind is not Kind.INDEX}) > 1


def _marks_against(paths: list[str], others: list[list[str]]) -> dict[str, Mark]:
    """The marks that tell these files from their partners in another pattern, if they have such partners."""
    marks = max((find_partners(paths, other) for other in others), key=len, default={})
    numbers = {mark.number for mark in marks.values()}
    # A file whose partner is missing gets its sample's name too, for the refusal that follows.
    lone = {path: mark for path in paths if marks for mark in find_marks(path) if mark.number in numbers}
    return lone | marks


def _marks_beside(paths: list[str], others: list[list[str]]) -> dict[str, Mark]:
    """Return the marks to remove from the names, so that `a_R1.fq` joins the `a.fa` of another pattern."""
    stems = {stem(path) for other in others for path in other}
    return {
        path: mark
        for path in paths
        if stem(path) not in stems
        for mark in find_marks(path)
        if mark.kind in (Kind.CERTAIN, Kind.READ, Kind.NUMBER) and mark.sample in stems
    }


def _in_step(files: list[str], marks: dict[str, Mark]) -> tuple[str, ...]:
    """Order the files lane by lane, each first read followed by its mate. Index reads come last."""

    def order(path: str) -> tuple[bool, object, int]:
        return marks[path].kind is Kind.INDEX, natural(marks[path].pair), marks[path].number

    return tuple(sorted(files, key=order) if len(files) > 1 else files)


def _differences(folders: list[str]) -> list[str]:
    """Strip the prefix and suffix that all the names share."""
    parts = [folder.split("/") for folder in folders]
    start = min(_shared(parts), min(map(len, parts)) - 1)
    end = _shared([one[:start:-1] for one in parts])
    return ["-".join(one[start : len(one) - end]) for one in parts]


def _shared(lists: list[list[str]]) -> int:
    alike = [len(set(items)) == 1 for items in zip(*lists, strict=False)]
    return [*alike, False].index(False)


def _joined(tables: dict[str, _Table]) -> list[Sample]:
    examples = {name: paths[0] for table in tables.values() for name, paths in table.items() if paths}
    refuse(
        [
            f"sample {name} has {path} and no match for {key!r}; add the file, or pair the files in a sheet"
            for name, path in examples.items()
            for key, table in tables.items()
            if name not in table
        ]
    )
    return [
        Sample(name, f"sample {name}", {key: table[name] for key, table in tables.items() if table[name]}, {})
        for name in examples
    ]
