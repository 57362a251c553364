"""Makes samples from the rows of a sheet."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from lidc_agent.apps.values import quote
from lidc_agent.client.samples.globs import Globs
from lidc_agent.client.samples.mate_params import mate_problem, step_problem
from lidc_agent.client.samples.mates import are_mates
from lidc_agent.client.samples.sample import Sample, folder_stem, name_problem, refuse, stem
from lidc_agent.client.samplesheets.cells import param_values, size_value
from lidc_agent.client.samplesheets.columns import (
    Columns,
    check_jobs_differ,
    find_columns,
    flag,
    is_known,
    parse_choices,
)
from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.client.samplesheets.lanes import Lane, join_lanes
from lidc_agent.client.samplesheets.table import read_table
from lidc_agent.errors import UsageError
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.offer import FILE_TYPES, Offer


def read_sheet(
    path: Path, offer: Offer, given: Collection[str], warn: Callable[[str], None], column_words: Sequence[str]
) -> list[Sample]:
    choices = parse_choices(column_words, offer)
    table = read_table(path, lambda title: is_known(title, offer, choices), warn)
    columns = find_columns(str(path), table, offer, given, choices, warn)
    reader = _RowReader(path, table.header, columns, offer, Globs(str(path.parent.resolve())))
    samples, problems = [], []
    for name, lanes in reader.lanes_by_name(table.rows).items():
        try:
            samples.append(reader.sample(name, lanes))
        except UsageError as error:
            problems.append(f"{reader.place(name, lanes)}: {error}")
    refuse(problems)
    check_jobs_differ(str(path), table, offer, columns, samples)
    if len(samples) < len(table.rows):
        warn(f"{path}: rows with the same sample name are joined into one job, in the order of the sheet")
    if samples[-1].name.lower() in ("total", "sum"):
        warn(f"warning: {samples[-1].place} is read as a sample; if it is a row of totals, delete it")
    return samples


@dataclass(frozen=True)
class _RowReader:
    """Reads the rows of one sheet, and collects their problems."""

    path: Path
    header: Row
    columns: Columns
    offer: Offer
    globs: Globs

    def lanes_by_name(self, rows: list[Row]) -> dict[str, list[Lane]]:
        named = dict[str, list[Lane]]()
        taken = dict[str, str]()
        problems = []
        # Even an empty cell too many may be the sign of a stray separator, unless every row has it.
        longest = max(len(self.header.cells), min(len(row.cells) for row in rows))
        # Only a name that the user wrote says that two rows are one sample.
        may_join = self.columns.sample is not None and any(
            self.offer.params[key].type == "files" for key in self.columns.params
        )
        for row in rows:
            try:
                self._check_cells(row, longest)
                name = self._name(lane := self._lane(row))
                if not (may_join and name in named) and (
                    problem := name_problem(name, f"line {row.line}", taken)
                ):
                    raise UsageError(f"{problem}; {self._renaming()}")
                named.setdefault(name, []).append(lane)
            except UsageError as error:
                problems.append(f"{self.path}, line {row.line}: {error}")
            if len(named) > MAX_SAMPLES:
                raise UsageError(
                    f"{self.path}, line {row.line}: over the limit of {MAX_SAMPLES:,} samples; split the sheet"
                )
        refuse(problems)
        return named

    def sample(self, name: str, lanes: list[Lane]) -> Sample:
        params, settings = lanes[0].params, lanes[0].settings
        if len(lanes) > 1:
            params, settings = join_lanes(lanes, self.header, self.columns, self.offer)
        if problem := mate_problem(self.offer, params):
            raise UsageError(problem)
        headers = {key: self.header.cell(self.columns.sizes[key]) for key in settings}
        columns = frozenset((*self.columns.params, *self.columns.sizes))
        return Sample(name, self.place(name, lanes), params, settings, headers, columns=columns)

    def place(self, name: str, lanes: list[Lane]) -> str:
        lines = ", ".join(str(lane.row.line) for lane in lanes[:8]) + (", ..." if len(lanes) > 8 else "")
        return f"{self.path}, {'lines' if len(lanes) > 1 else 'line'} {lines} ({name})"

    def _check_cells(self, row: Row, longest: int) -> None:
        width = max(index for index, title in enumerate(self.header.cells, 1) if title)
        if row.is_delimited and (any(row.cells[width:]) or len(row.cells) > longest):
            raise UsageError(
                f"it has {len(row.cells)} cells and the header has {width}; "
                "name every column, and put quotes round a value that has the separator in it"
            )
        for index, flaw in row.flaws.items():
            if index in self.columns.used:
                raise UsageError(f"its {quote(self.header.cell(index))} {flaw}")

    def _lane(self, row: Row) -> Lane:
        params, settings = {}, {}
        for key, indexes in self.columns.params.items():
            is_number = self.offer.params[key].type in ("int", "float", "bool")
            cells = filter(None, map(row.number if is_number else row.cell, indexes))
            if values := [param_values(key, self.offer.params[key], cell, self.globs) for cell in cells]:
                params[key] = _merged(values)
        for key, index in self.columns.sizes.items():
            if cell := row.number(index):
                settings[key] = size_value(key, cell)
        return Lane(row, params, settings)

    def _name(self, lane: Lane) -> str:
        if self.columns.sample is not None:
            name = lane.row.cell(self.columns.sample)
            if self.columns.sample in lane.row.unlike_shown:
                raise UsageError(
                    f"its name is stored as the number {name}, and its format shows something else; "
                    "format the column as Text and type the name again"
                )
        elif files := [key for key in lane.params if self.offer.params[key].type in FILE_TYPES]:
            value = lane.params[files[0]][0]
            value = re.sub(r"@[^/@]*$", "", value) if DataName.is_reference(value) else value
            name = folder_stem(value) if self.offer.params[files[0]].type == "dir" else stem(value)
        else:
            name = next(filter(None, map(lane.row.cell, sorted(self.columns.used))), "")
        if not name:
            raise UsageError("it has no sample name; give it one in a 'sample' column, or delete the row")
        return normalize("NFC", name)

    def _renaming(self) -> str:
        if self.columns.sample is None:
            return f"add a 'sample' column that names each row, or {flag('sample', 'HEADER')}"
        return f"change it, or take the names from another column with {flag('sample', 'HEADER')}"


def _merged(cells: list[list[str]]) -> tuple[str, ...]:
    """One parameter's values from several columns. Patterns for the first reads and for the second alternate."""
    if (
        len(cells) == 2
        and max(map(len, cells)) > 1
        and any(are_mates(cells[0][0], path) for path in cells[1])
    ):
        if problem := step_problem(*cells):
            raise UsageError(problem)
        return tuple(chain.from_iterable(zip(*cells, strict=True)))
    return tuple(chain.from_iterable(cells))
