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

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#") and 0 not in self.flaws

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""
