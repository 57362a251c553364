"""What can happen to an attempt at its runner. `lifecycle` says what each does to its record."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Exit
from lidc_agent.protocol.placement import Ending, Moved, Report


class Durability(Enum):
    # Not written. After a restart the same action runs again, and gives the event again.
    MEMORY = auto()
    # Written first, but a power cut may lose it. The same action then runs again.
    WRITTEN = auto()
    # Written and synced first. If that fails, the event has not happened.
    SYNCED = auto()
    # Written and synced, but it takes effect in memory even if that fails.
    URGENT = auto()


class Event:
    durability: ClassVar[Durability] = Durability.MEMORY


@dataclass(frozen=True)
class StagingProgressed(Event):
    text: str
    moved: Moved


@dataclass(frozen=True)
class Staged(Event):
    """Synced, because the launch follows, and a restarted agent must not launch the attempt again."""

    durability = Durability.SYNCED
    app: App
    moved: Moved


@dataclass(frozen=True)
class Launched(Event):
    pass


@dataclass(frozen=True)
class Queued(Event):
    reason: str


@dataclass(frozen=True)
class Started(Event):
    pass


@dataclass(frozen=True)
class NodeSilence(Event):
    """The attempt's node has gone out of touch, or is back."""

    silent: bool


@dataclass(frozen=True)
class Exited(Event):
    """Nothing of the attempt runs, and nothing of it can start. It may never have been launched."""

    exit: Exit


@dataclass(frozen=True)
class Described(Event):
    """Synced, so that the home hears the same ending before and after a restart."""

    durability = Durability.SYNCED
    ending: Ending


@dataclass(frozen=True)
class FilesLost(Event):
    """The log or the outputs were removed before the home collected them. `ending` lists what is left."""

    durability = Durability.SYNCED
    ending: Ending


@dataclass(frozen=True)
class LeaseUnrenewed(Event):
    """Its home is up, but has not renewed its lease for a while."""


@dataclass(frozen=True)
class NewsHeard(Event):
    report: Report


@dataclass(frozen=True)
class Reported(Event):
    """The home has the results or does not want them, or we have given up on reaching it."""


@dataclass(frozen=True)
class CleanedUp(Event):
    durability = Durability.WRITTEN


@dataclass(frozen=True)
class Stop(Event):
    """Urgent, because on a full disk it may be this very attempt that keeps the write from succeeding."""

    durability = Durability.URGENT
    # Why this cluster stops it. Empty if its home asked for that.
    cause: str = ""
    bars_job: bool = False


@dataclass(frozen=True)
class HandBack(Event):
    """This cluster no longer wants it, unless it has started. A restarted agent comes to that conclusion again."""

    cause: str


@dataclass(frozen=True)
class Withdraw(Event):
    """The home would like to move the job elsewhere, provided that it has not started here."""


@dataclass(frozen=True)
class Restarted(Event):
    """The agent has started, and found the attempt in its database."""


@dataclass(frozen=True)
class Restored(Event):
    """The database has been restored from a backup, so the attempt may have come further than its record says."""

    durability = Durability.SYNCED
