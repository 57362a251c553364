"""Decides which column of a sheet gives each parameter, each size and the samples' names."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from unicodedata import normalize

from lidc_agent.apps.params import find_param
from lidc_agent.apps.values import quote
from lidc_agent.client.samples.mate_params import mate_params
from lidc_agent.client.samples.read_marks import is_fastq
from lidc_agent.client.samples.sample import Sample, refuse
from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.client.samplesheets.table import Table
from lidc_agent.errors import UsageError, suggestion
from lidc_agent.protocol.offer import Offer

SAMPLE = "sample"
# The name in `--column '=HEADER'`, which says that a column does not matter.
NOTHING = ""
# With the words for each in messages.
SIZES = {"cpu": "CPUs", "mem": "memory", "disk": "disk", "gpu": "GPUs", "time": "limit on run time"}
MAX_LISTED = 50

_OTHER_WORDS = {
    "memory": "mem",
    "ram": "mem",
    "cores": "cpu",
    "runtime": "time",
    "walltime": "time",
    "timelimit": "time",
}
_SAMPLE_SYNONYM = re.compile(r"sample[ _.-]?(id|name)")
# Headers with the word in them that describe a sample, and do not name it.
_ABOUT_SAMPLE = re.compile(r"plate|well|project|type|group|model|date|size|rate|source|desc|note|count|sheet")


@dataclass(frozen=True)
class Columns:
    """The column that each name is read from, counted from 0."""

    sample: int | None
    params: dict[str, list[int]]
    sizes: dict[str, int]
    # The titles of the columns that are not read, unless the user has said that they do not matter.
    unread: dict[int, str]

    @property
    def used(self) -> set[int]:
        named = [] if self.sample is None else [self.sample]
        return {*named, *self.sizes.values(), *(index for some in self.params.values() for index in some)}


def parse_choices(words: Sequence[str], offer: Offer) -> dict[str, list[str]]:
    """Read the `NAME=HEADER` words of `--column`. A name with no headers is read from no column."""
    choices: dict[str, list[str]] = {}
    for word in words:
        typed, equals, title = (part.strip() for part in word.partition("="))
        if not equals:
            raise UsageError(f"--column {quote(word)} is not NAME=HEADER; write it like --column sample=Run")
        if title and not typed:
            choices.setdefault(NOTHING, []).append(title)
            continue
        if not (name := _name_of(typed, offer)):
            names = [SAMPLE, *offer.params, *SIZES]
            raise UsageError(
                f"--column {quote(word)}: {offer} has no {quote(typed)}; before the '=' goes one of "
                f"{', '.join(dict.fromkeys(names))}, and after it the header.{suggestion(typed, names)}".rstrip(
                    "."
                )
            )
        if name in choices and not (title and choices[name] and _takes_several(name, offer)):
            raise UsageError(f"--column is given twice for {name!r}; keep one")
        choices.setdefault(name, []).extend([title] if title else [])
    return choices


def is_known(title: str, offer: Offer, choices: Mapping[str, list[str]]) -> bool:
    """Whether a cell with this text shows that its row is the header."""
    title = _folded(title)
    chosen = any(title == _folded(one) for titles in choices.values() for one in titles)
    return chosen or title == SAMPLE or bool(_SAMPLE_SYNONYM.fullmatch(title) or find_param(offer, title))


def find_columns(
    sheet: str,
    table: Table,
    offer: Offer,
    given: Collection[str],
    choices: Mapping[str, list[str]],
    warn: Callable[[str], None],
) -> Columns:
    header, where = table.header.cells, f"{sheet}, line {table.header.line}"
    found = _chosen(where, table.titles, offer, choices)
    found |= _by_own_name(where, header, offer, found)
    unread = [index for index, title in enumerate(header) if title and not _is_read(index, found)]
    # A column that `--column NAME=` turned off is not mistaken for another name's.
    unread = [index for index in unread if _name_of(header[index], offer) not in choices]
    alike = [] if SAMPLE in found else [index for index in unread if _resembles_sample(header[index])]
    if len(alike) == 1 and _SAMPLE_SYNONYM.fullmatch(_folded(header[alike[0]])):
        warn(f"{sheet}: the column {quote(header[alike[0]])} names the samples")
        found[SAMPLE], unread, alike = alike, [index for index in unread if index not in alike], []
    problems = [_which_sample(where, [header[index] for index in alike])] if alike else []
    # A parameter of several files may be meant to read `reads2` as well as `reads`.
    open_names = {
        name: [header[index] for index in found.get(name, [])]
        for name in [*offer.params, *SIZES]
        if name not in found or (name not in choices and _takes_several(name, offer))
    }
    refuse(problems + _near_misses(where, [header[i] for i in unread if i not in alike], offer, open_names))
    columns = Columns(
        next(iter(found.get(SAMPLE, [])), None),
        {
            key: indexes
            for name, indexes in found.items()
            if indexes and (key := find_param(offer, name)) is not None
        },
        {name: indexes[0] for name, indexes in found.items() if indexes and _is_size(name, offer)},
        {
            index: title
            for index, title in enumerate(table.titles)
            if not _is_read(index, found)
            and (table.header.cell(index) or any(r.cell(index) for r in table.rows))
        },
    )
    _tell(sheet, table, offer, columns, warn)
    _check_enough(sheet, table, offer, given, columns)
    return columns


def flag(name: str, title: str = "") -> str:
    """The option as it is typed in a shell."""
    return "--column " + (shlex.quote(f"{name}={title}") if title.isprintable() else f"{name}=HEADER")


def differing(rows: Sequence[Row], columns: Columns) -> dict[int, str]:
    """The titles of the unread columns in which the rows have more than one value. An empty cell is no value."""
    found = {}
    for index, title in columns.unread.items():
        values = {normalize("NFKC", row.cell(index)).casefold() for row in rows} - {""}
        # R and pandas number the rows in a first column that has no header.
        counts_rows = title == "column 1" and all(map(str.isdigit, values))
        if len(values) > 1 and not counts_rows:
            found[index] = title
    return found


def ignore_flags(titles: Iterable[str]) -> str:
    """Always in quotes, since zsh expands a word that begins with '='."""
    typed = dict.fromkeys(" ".join(title.split()) for title in titles)
    words = (shlex.quote(f"={title}") if title.isprintable() else "=HEADER" for title in typed)
    return " ".join(f"--column '{word}'" if word.startswith("=") else f"--column {word}" for word in words)


def check_jobs_differ(
    sheet: str, table: Table, offer: Offer, columns: Columns, samples: Sequence[Sample]
) -> None:
    """If all the samples are one job, what tells them apart is probably in a column that is not read."""
    if len(samples) < 2 or any(sample.params != samples[0].params for sample in samples):
        return
    if titles := list(differing(table.rows, columns).values()):
        unset = [key for key in offer.params if key not in columns.params]
        ways = " or ".join(flag(key, titles[0]) for key in (unset or list(offer.params))[:5])
        raise UsageError(
            f"{sheet}: every sample would be the same job, because the rows differ only in "
            f"{_listed([quote(title) for title in titles])}, which {offer} does not take; to read a parameter "
            f"from such a column, add {ways}, and if the same job is meant, add {ignore_flags(titles)}"
        )


def _folded(title: str) -> str:
    """A header may have a line break, which is typed as a space."""
    return " ".join(normalize("NFC", title).lower().split())


def _name_of(title: str, offer: Offer) -> str | None:
    if title.lower() == SAMPLE:
        return SAMPLE
    return find_param(offer, title) or (title.lower() if title.lower() in SIZES else None)


def _is_size(name: str, offer: Offer) -> bool:
    return name in SIZES and name not in offer.params


def _takes_several(name: str, offer: Offer) -> bool:
    return name in offer.params and offer.params[name].type == "files"


def _is_read(index: int, found: Mapping[str, list[int]]) -> bool:
    return any(index in indexes for indexes in found.values())


def _listed(titles: Sequence[str]) -> str:
    return ", ".join(titles[:MAX_LISTED]) + (", ..." if len(titles) > MAX_LISTED else "")


def _chosen(
    where: str, header: list[str], offer: Offer, choices: Mapping[str, list[str]]
) -> dict[str, list[int]]:
    found = {name: list[int]() for name in choices}
    problems = []
    for name, titles in choices.items():
        for title in titles:
            exact = [index for index, one in enumerate(header) if one == title]
            indexes = exact or [index for index, one in enumerate(header) if _folded(one) == _folded(title)]
            if not indexes:
                problems.append(
                    f"{where}: {flag(name, title)} names no column; the headers are "
                    f"{_listed([quote(one) for one in header if one])}.{suggestion(title, header)}".rstrip(
                        "."
                    )
                )
            elif len(indexes) > 1 and name != NOTHING and not _takes_several(name, offer):
                problems.append(f"{where}: the column {quote(title)} is repeated; keep one")
            found[name] += indexes
    refuse(problems)
    return found


def _by_own_name(
    where: str, header: list[str], offer: Offer, chosen: dict[str, list[int]]
) -> dict[str, list[int]]:
    """The columns whose headers are names that `--column` has not dealt with."""
    found = dict[str, list[int]]()
    problems = []
    for index, title in enumerate(header):
        if (name := _name_of(title, offer)) is None or name in chosen:
            continue
        # With `--column hours=time`, that column no longer sets the limit. Any column may also name the samples.
        readers = {reader for reader, indexes in chosen.items() if index in indexes}
        if NOTHING in readers:
            continue
        if name != SAMPLE and (readers if _is_size(name, offer) else readers - {SAMPLE}):
            continue
        if name in found and not _takes_several(name, offer):
            problems.append(f"{where}: the column {quote(title)} is repeated; keep one")
        found.setdefault(name, []).append(index)
    refuse(problems)
    return found


def _resembles_sample(title: str) -> bool:
    word = title[:100].lower()
    return (SAMPLE in word or _is_close(word, SAMPLE)) and not _ABOUT_SAMPLE.search(word)


def _is_close(word: str, name: str) -> bool:
    # A lower bar takes 'tissue' and 'timepoint' for 'time'.
    return SequenceMatcher(None, word, name.lower()).ratio() >= 0.75


def _which_sample(where: str, titles: list[str]) -> str:
    ways = " or ".join(flag(SAMPLE, title) for title in titles[:5])
    return (
        f"{where}: no column is called 'sample', and {' or '.join(map(quote, titles[:5]))} may name the samples; "
        f"add {ways}, or give another header, or {flag(SAMPLE)} to name them after their files"
    )


def _near_misses(where: str, titles: list[str], offer: Offer, names: Mapping[str, list[str]]) -> list[str]:
    """Ignoring a column that was meant for a parameter would run every job with another value.

    `names` are those that could take another column, with the headers that they read already.
    """
    meant: dict[str, list[str]] = {}
    for title in titles:
        word = re.sub(r"\s*[(\[].*|[ _.-]([kmgt]i?b|file(name)?s?|paths?)$", "", title[:100].lower())
        word = _OTHER_WORDS.get(re.sub("[ _-]", "", word), word)
        if close := [name for name in names if _is_close(word, name)]:
            best = max(close, key=lambda name: SequenceMatcher(None, word, name.lower()).ratio())
            meant.setdefault(best, []).append(title)
    problems = []
    for name, some in meant.items():
        joint = " " if _takes_several(name, offer) else " or "
        read = joint.join(flag(name, title) for title in [*names[name][:1], *some])
        problems.append(
            f"{where}: {offer} takes no column {' or '.join(map(quote, some))}; if you meant {name!r}, "
            f"add {read}, and if not, add {flag(name, *names[name][:1])}"
        )
    return problems


def _tell(sheet: str, table: Table, offer: Offer, columns: Columns, warn: Callable[[str], None]) -> None:
    header = table.header.cells
    if ignored := [
        quote(title) if table.header.cell(index) else title for index, title in columns.unread.items()
    ]:
        warn(f"warning: {sheet}: ignoring the columns that {offer} does not take: {_listed(ignored)}")
    for name, index in columns.sizes.items():
        if any(row.cell(index) for row in table.rows):
            warn(
                f"{sheet}: the column {quote(header[index])} sets each job's {SIZES[name]}; "
                f"if it means something else, add {flag(name)}"
            )


def _check_enough(sheet: str, table: Table, offer: Offer, given: Collection[str], columns: Columns) -> None:
    known = {find_param(offer, name) for name in given} | columns.params.keys()
    unset = [key for key in offer.params if key not in known]
    missing = [key for key in unset if not offer.params[key].optional and offer.params[key].default is None]
    example = _example(table, offer, columns, missing or unset or list(offer.params), unset)
    if missing:
        needs = f"parameter{'s' if len(missing) > 1 else ''} {' and '.join(map(repr, missing))}"
        raise UsageError(
            f"{sheet}: {offer} needs the {needs}, which no column gives; add {example}, or give "
            f"{missing[0]}=VALUE on the command line. If this is no sheet, write --each 'KEY=PATTERN'"
        )
    if not any(row.cell(i) for indexes in columns.params.values() for i in indexes for row in table.rows):
        fix = (
            f"name a column after one of {', '.join(offer.params)}, or add {example}" if offer.params else ""
        )
        raise UsageError(
            f"{sheet}: no column sets a parameter of {offer}, so every sample would be the same job; "
            f"{fix or 'it takes none, so run it without --each'}"
        )


def _example(table: Table, offer: Offer, columns: Columns, keys: list[str], unset: list[str]) -> str:
    """Suggest `--column` options for the first of `keys`, with the sheet's unused columns of reads if it has any."""
    header, used = table.header.cells, columns.used
    reads = {
        title: cells[0]
        for index, title in enumerate(header)
        if index not in used
        and title
        and (cells := [row.cell(index) for row in table.rows if row.cell(index)])
        if is_fastq(cells[0])
    }
    pairs = [pair for pair in mate_params(offer, list(reads.values())) if set(pair) <= set(unset)]
    several = [key for key in keys if _takes_several(key, offer)]
    if pairs and len(reads) == 2:
        return " ".join(flag(key, title) for key, title in zip(pairs[0], reads, strict=True))
    if len(several) == 1 and 0 < len(reads) <= 2:
        return " ".join(flag(several[0], title) for title in reads)
    return flag(keys[0], "HEADER") if keys else ""
