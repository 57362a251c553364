"""What is stored has a format number. Step N of its migrations takes it from format N to N + 1."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from lidc_agent.errors import LidcError

Step = TypeVar("Step")


def steps_after(found: int, migrations: Sequence[Step], path: Path) -> Iterator[tuple[int, Step]]:
    """The steps still to take, each with the format that it leads to."""
    if found > len(migrations):
        raise LidcError(f"{path} has format {found}, from a newer lidc-agent; upgrade this one")
    return enumerate(migrations[found:], found + 1)
