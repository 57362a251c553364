"""Joins the rows of one sample, one for each lane, into one job."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

from lidc_agent.apps.values import quote
from lidc_agent.client.marks import is_fastq
from lidc_agent.client.mate_params import mate_params
from lidc_agent.client.samplesheets.columns import Columns
from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer

# Rows that differ in such a column are different samples under one name, and not lanes.
_BIOLOGY = re.compile(
    r"(patient|subject|donor|individual|(bio(logical)?[ _]?)?rep(licate)?|condition|treatment|tissue|genotype"
    r"|time[ _]?(point)?|day)([ _]?id)?",
    re.I,
)


@dataclass(frozen=True)
class Lane:
    """What one row gives."""

    row: Row
    params: dict[str, tuple[str, ...]]
    settings: dict[str, str]


def join_lanes(
    lanes: Sequence[Lane], header: Row, columns: Columns, offer: Offer
) -> tuple[dict[str, tuple[str, ...]], dict[str, str]]:
    """Return the job's parameters and sizes. The files stay in the order of the rows, so mates stay in step."""
    first, params, settings = lanes[0], {}, dict[str, str]()
    growing = [key for key in columns.params if _grows(key, lanes, offer)]
    if not growing:
        raise UsageError(
            "give each row its own name, since rows are joined only when they add to a parameter of several files"
        )
    for key, indexes in columns.params.items():
        if key in growing:
            _check_same_cells_filled(lanes, header, indexes)
            params[key] = tuple(path for lane in lanes for path in lane.params[key])
        elif any(lane.params.get(key) != first.params.get(key) for lane in lanes):
            raise _differ(header, indexes[0])
        elif key in first.params:
            params[key] = first.params[key]
    for key, index in columns.sizes.items():
        if len(texts := {lane.settings[key] for lane in lanes if key in lane.settings}) > 1:
            raise _differ(header, index)
        settings.update((key, text) for text in texts)
    for index, title in enumerate(header.cells):
        if _BIOLOGY.fullmatch(title):
            notes = {normalize("NFKC", lane.row.cell(index)).casefold() for lane in lanes}
            if len(notes - {""}) > 1:
                raise _differ(header, index)
    return params, settings


def _grows(key: str, lanes: Sequence[Lane], offer: Offer) -> bool:
    """Files that every row repeats, such as an index, are given once. Repeated reads are kept, to be refused."""
    values = {lane.params.get(key, ()) for lane in lanes}
    if offer.params[key].type != "files" or values == {()}:
        return False
    paths = [path for value in values for path in value]
    return (
        len(values) > 1 or any(map(is_fastq, paths)) or any(key in pair for pair in mate_params(offer, paths))
    )


def _check_same_cells_filled(lanes: Sequence[Lane], header: Row, indexes: list[int]) -> None:
    for index in indexes:
        empty = [lane.row.line for lane in lanes if not lane.row.cell(index)]
        if 0 < len(empty) < len(lanes):
            raise UsageError(
                f"its {quote(header.cell(index))} is empty on line {empty[0]} but not in every row, so its files "
                "would be out of step; fill the cell, or give that row its own name"
            )


def _differ(header: Row, index: int) -> UsageError:
    return UsageError(
        f"the rows differ in {quote(header.cell(index))}, so they are not lanes of one job; "
        "make them agree, or give each row its own name"
    )
