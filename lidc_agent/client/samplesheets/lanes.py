"""Joins the rows of one sample, one for each lane, into one job."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lidc_agent.apps.values import quote
from lidc_agent.client.samples.mate_params import mate_params
from lidc_agent.client.samples.read_marks import is_fastq
from lidc_agent.client.samplesheets.columns import Columns, differing, ignore_flags
from lidc_agent.client.samplesheets.grid import Row
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import Offer

# Lanes may differ only in columns about the sequencing and its files. Any other, such as `status` or `antibody`,
# may tell two samples apart. Such a header has one of these words, and no word that is not here or in the next.
_TECHNICAL = (
    r"lanes?|run|unit|flow ?cell|fcid|library|lib|barcode|index|i[57]|read ?group|rg|pu|instrument|sequencer"
    r"|tech(nical)? ?rep(licate)?|chunk|size|m?bytes|m?bases|spots?|reads?|md5|sha|checksum|file|path|url|uri|ftp"
    r"|aspera|fastq|fq|(seq(uencing)?|release|load|create) ?date"
)
_QUALIFIER = (
    r"id|name|no|nr|num(ber)?|count|total|avg|len(gth)?|accession|alias|date|sum|[kmg]i?b|r|sra|download|submitted"
    r"|seq(uencing)?|of|[0-9]"
)
_LANE_HEADER = re.compile(rf"(({_QUALIFIER}) ?)*({_TECHNICAL})( ?({_TECHNICAL}|{_QUALIFIER}))*")
MAX_LANE_HEADER = 40


@dataclass(frozen=True)
class Lane:
    """The parameters and sizes from one row of a sample."""

    row: Row
    params: dict[str, tuple[str, ...]]
    settings: dict[str, str]


def join_lanes(
    lanes: Sequence[Lane], header: Row, columns: Columns, offer: Offer
) -> tuple[dict[str, tuple[str, ...]], dict[str, str]]:
    """Return the job's parameters and sizes. The files stay in the order of the rows, so mates stay in step."""
    first = lanes[0]
    params = {}
    settings = dict[str, str]()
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
    _check_one_sample([lane.row for lane in lanes], columns)
    return params, settings


def _check_one_sample(rows: list[Row], columns: Columns) -> None:
    titles = [
        title
        for index, title in differing(rows, columns).items()
        if not _is_about_lanes(title, [row.cell(index) for row in rows])
    ]
    if titles:
        raise UsageError(
            f"the rows differ in {' and '.join(map(quote, titles))}, so they may be different samples; give each "
            f"its own name, or if they are lanes of one sample, add {ignore_flags(titles)}"
        )


def _is_about_lanes(title: str, cells: list[str]) -> bool:
    words = " ".join(re.findall(r"[^\W_]+", title.lower()))
    if len(words) <= MAX_LANE_HEADER and _LANE_HEADER.fullmatch(words):
        return True
    return all(is_fastq(cell) or re.match(r"\w+://|/", cell) for cell in cells if cell)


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
