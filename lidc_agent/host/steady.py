"""A clock for expiry. If the wall clock jumps forward, it must not make us give up jobs or delete data early."""

from lidc_agent.host.clock import Host, monotonic
from lidc_agent.host.storage import Database

CATCHING_UP = 2


class SteadyClock:
    """Follows the wall clock, but never backwards, and at most twice as fast as time passes, also over restarts."""

    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host
        self._time, self._read_at = float(database.counter("steady") or host.now()), monotonic()

    def now(self) -> float:
        latest = self._time + CATCHING_UP * (monotonic() - self._read_at)
        self._time, self._read_at = max(self._time, min(self._host.now(), latest)), monotonic()
        return self._time

    def stamp(self) -> float:
        """A last-used time for something in use now. It is the later of the two clocks, in case either is wrong."""
        return max(self.now(), self._host.now())

    def save(self) -> None:
        self._database.set_counter("steady", int(self.now()))
