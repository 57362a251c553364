"""The offers and task updates that a framework receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True, eq=False)
class Offer:
    """One slot, for `Framework.accept` or `reject`."""

    cluster: str
    executor: str
    """The id of the executor's job. Offers with the same id share its memory."""
    warm: bool
    """The executor is running, and has just ended its tasks."""
    attributes: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Update:
    task: Any
    """As it was given to `accept`."""
    state: str
    """running, finished, failed, killed or lost. All but the first are final."""
    executor: str
    result: Any = None
    error: Exception | None = None
    """What the task raised, or why it was lost."""
