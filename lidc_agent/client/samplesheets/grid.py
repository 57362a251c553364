"""A sheet's cells as text, whatever kind of file they came from."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    """A row that is not blank."""

    # The number of its first line.
    line: int
    cells: list[str]
    # By column, why a cell's text cannot be trusted. It matters only if the column is read.
    flaws: dict[int, str] = field(default_factory=dict)
    # It was split at separators, so one stray separator would have moved its cells.
    is_delimited: bool = True
    # By column, a workbook's numbers without the zeros and the text that their formats add.
    numbers: dict[int, str] = field(default_factory=dict)
    # The columns of numbers whose text is not what the workbook shows.
    unlike_shown: set[int] = field(default_factory=set)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#") and 0 not in self.flaws

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def number(self, index: int) -> str:
        return self.numbers.get(index, self.cell(index))

    def copy_cell(self, index: int, source: "Row") -> None:
        self.cells.extend([""] * (index + 1 - len(self.cells)))
        self.cells[index] = source.cell(index)
        for mine, theirs in ((self.flaws, source.flaws), (self.numbers, source.numbers)):
            if index in theirs:
                mine[index] = theirs[index]
        self.unlike_shown.update(source.unlike_shown & {index})
