"""Samples from a sheet, as spreadsheets save one."""

import csv
import os
import re
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path

from lidc_agent.apps.params import find_param
from lidc_agent.apps.references import is_accession
from lidc_agent.apps.values import quote
from lidc_agent.client.globs import MAGIC, Globs
from lidc_agent.client.sample import Sample, name_problem, refuse, stem
from lidc_agent.errors import UsageError, suggestion
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import FILE_TYPES, Offer, Param

MAX_BYTES = 16 * 2**20
ROW_SETTINGS = ("cpu", "mem", "disk", "gpu", "time")
_OTHER_WORDS = {"memory": "mem", "ram": "mem", "cores": "cpu", "runtime": "time", "walltime": "time"}

# With the number of its first line.
_Row = tuple[int, list[str]]


def read_sheet(path: Path, offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
    (header_line, header), rows = _table(path, offer, warn)
    columns = _columns(f"{path}, line {header_line}", header, offer)
    width = max(index for index, title in enumerate(header, 1) if title)
    filled = {index for _, cells in rows for index, cell in enumerate(cells[:width]) if cell}
    if ignored := [i for i, title in enumerate(header) if i not in columns and (title or i in filled)]:
        titles = ", ".join(quote(header[i]) if header[i] else f"column {i + 1}" for i in ignored[:50])
        warn(
            f"{path}: ignoring the columns that {offer} does not take: {titles}{', ...' * (len(ignored) > 50)}"
        )
    # Even an empty cell too many may be the sign of a stray separator, unless every row has it.
    longest = max(len(header), min(len(cells) for _, cells in rows))
    fix = "change it" if "sample" in columns.values() else "add a 'sample' column that names each row"
    globs, samples, problems = Globs(str(path.parent.resolve())), [], []
    taken: dict[str, str] = {}
    for line, cells in rows:
        try:
            if any(cells[width:]) or len(cells) > longest:
                raise UsageError(
                    f"it has {len(cells)} cells and the header has {width}; "
                    "name every column, and put quotes round a value that has the separator in it"
                )
            pairs = [(columns[i], cell) for i, cell in enumerate(cells) if cell and i in columns]
            params, settings = _values(pairs, offer, globs)
            name = (
                dict(pairs).get("sample", "") if "sample" in columns.values() else _name(pairs, params, offer)
            )
            if not name:
                raise UsageError("it has no sample name; give it one in a 'sample' column, or delete the row")
            if problem := name_problem(name, f"line {line}", taken):
                raise UsageError(f"{problem}; {fix}")
            samples.append(Sample(name, f"{path}, line {line} ({name})", params, settings))
        except UsageError as error:
            problems.append(f"{path}, line {line}: {error}")
    refuse(problems)
    if samples[-1].name.lower() in ("total", "sum"):
        warn(f"{samples[-1].place} is read as a sample; if it is a row of totals, delete it")
    return samples


def _lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: larger than a sheet's limit of {MAX_BYTES // 2**20} MiB; split it")
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return [line + "\n" for line in text.split("\n")]
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        pass
    raise UsageError(f"{path}: not UTF-8 text; save it as CSV UTF-8")


def _table(path: Path, offer: Offer, warn: Callable[[str], None]) -> tuple[_Row, list[_Row]]:
    lines = _lines(path)
    stated = re.match(r'"?sep=([^\w"\n])', lines[0], re.I)
    # The separator is the one that gives the first header, and then the fullest. `#sample` is a last resort.
    names, found = {"sample", *map(str.lower, offer.params)}, []
    for order, separator in enumerate(stated[1] if stated else ",;\t"):
        for line, cells in _rows(path, lines, separator, strict=False):
            comment, titles = cells[0].startswith("#"), [cells[0].lstrip("# "), *cells[1:]]
            known = [title.lower() in names for title in titles]
            if known[0] if comment else any(known):
                found.append(((comment, line, -sum(known), -len(titles), order), separator, titles))
                if not comment:
                    break
    if not found:
        raise UsageError(
            f"{path}: no row names 'sample' or a parameter of {offer} ({', '.join(offer.params) or 'it has none'}); "
            "add a header, with commas, semicolons or tabs. If this is no sheet, write --each 'KEY=PATTERN'"
        )
    (_, start, *_), separator, header = min(found)
    rows, comments = list[_Row](), []
    for line, cells in _rows(path, lines, separator, strict=True):
        if line > start and cells[0].startswith("#"):
            comments.append(line)
        elif line > start and cells not in (header, ["```"]):
            rows.append((line, cells))
        if len(rows) > MAX_SAMPLES:
            raise UsageError(
                f"{path}, line {line}: over the limit of {MAX_SAMPLES:,} samples; split the sheet"
            )
    if comments:
        warn(f"{path}: skipping the rows that begin with '#': {len(comments):,}, from line {comments[0]}")
    if not rows:
        raise UsageError(f"{path}: no rows below the header on line {start}; add a row for each sample")
    return (start, header), rows


def _rows(path: Path, lines: list[str], separator: str, strict: bool) -> Iterator[_Row]:
    reader, done = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            # A quote left open swallows the rows below. Within one line, loose quoting does no harm.
            if strict and reader.line_num > done + 1:
                list(csv.reader(lines[done : reader.line_num], reader.dialect, strict=True))
            if any(cells := [cell.strip() for cell in cells]):
                yield done + 1, cells
            done = reader.line_num
    except csv.Error:
        if strict:
            raise UsageError(
                f"{path}, line {done + 1}: a quote is not closed, or a cell is too long; correct the cell"
            ) from None


def _columns(where: str, header: list[str], offer: Offer) -> dict[int, str]:
    columns: dict[int, str] = {}
    problems, seen = [], set[str]()
    names = [*offer.params, *ROW_SETTINGS, *["sample"] * ("sample" not in map(str.lower, header))]
    for index, title in enumerate(header):
        key = "sample" if title.lower() == "sample" else find_param(offer, title) or title.lower()
        if key == "sample" or key in names:
            if key in seen and offer.params.get(key, Param()).type != "files":
                problems.append(f"{where}: the column {quote(title)} is repeated; keep one")
            columns[index] = key
            seen.add(key)
        elif title and (hint := _near_miss(title, names)):
            problems.append(f"{where}: {offer} takes no column {quote(title)}; correct or rename it.{hint}")
    refuse(problems)
    return columns


def _near_miss(title: str, names: list[str]) -> str:
    word = re.sub(r"\s*[(\[].*|[ _][kmgt]i?b$", "", title[:100].lower())
    word = _OTHER_WORDS.get(word, word)
    # By itself, `suggestion` takes 'tissue' and 'timepoint' for 'time'.
    return suggestion(word, (n for n in names if SequenceMatcher(None, word, n.lower()).ratio() >= 0.75))


def _values(
    pairs: list[tuple[str, str]], offer: Offer, globs: Globs
) -> tuple[dict[str, tuple[str, ...]], dict[str, str]]:
    params, settings = dict[str, list[str]](), {}
    for key, cell in pairs:
        if key in ROW_SETTINGS and key not in offer.params:
            settings[key] = _whole(cell) if key in ("cpu", "gpu") else _with_point(key, cell)
        elif own := find_param(offer, key):
            param, values = offer.params[own], params.setdefault(own, [])
            if param.type in FILE_TYPES:
                values += _files(cell, param, globs)
            elif param.type == "int":
                values.append(_whole(cell))
            else:
                values.append(_with_point(own, cell) if param.type == "float" else cell)
    return {key: tuple(values) for key, values in params.items()}, settings


def _whole(cell: str) -> str:
    """A data frame writes `4.0` for 4 in a column that has gaps."""
    return cell[:-2] if re.fullmatch(r"[+-]?[0-9]+[.,]0", cell) else cell


def _with_point(key: str, cell: str) -> str:
    if re.match(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}(?![0-9eE,.])", cell):
        ways = " or ".join(quote(cell.replace(",", mark)) for mark in (".", ""))
        raise UsageError(f"{key}: the comma in {quote(cell)} may mark decimals or thousands; write {ways}")
    return cell.replace(",", ".") if re.fullmatch(r"[+-]?[0-9]*,[0-9][^,.]*", cell) else cell


def _files(cell: str, param: Param, globs: Globs) -> list[str]:
    if DataName.is_reference(cell) or cell.startswith("job:"):
        return [cell]
    if os.path.lexists(globs.absolute(cell)):
        return [globs.absolute(cell)]
    cell = cell.replace("\\", "/")
    if param.type == "files" and MAGIC.search(cell):
        return globs.matches(cell)
    return [cell if is_accession(param, cell) else globs.absolute(cell)]


def _name(pairs: list[tuple[str, str]], params: dict[str, tuple[str, ...]], offer: Offer) -> str:
    for key, (value, *_) in params.items():
        if offer.params[key].type in FILE_TYPES:
            return stem(re.sub(r"@[^/@]*$", "", value) if DataName.is_reference(value) else value)
    return pairs[0][1] if pairs else ""
