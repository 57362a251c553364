"""`lidc leave`: takes no new job, waits for the unfinished ones, and then leaves the overlay."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from lidc_agent.errors import LidcError
from lidc_agent.home.service import Home
from lidc_agent.host.clock import monotonic
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol.admin import LEAVE, MAX_LISTED, Leave, Remaining
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.rpc.callee import Asked
from lidc_agent.runner.service import Runner

log = logging.getLogger(__name__)

# With `--now`, how long we try to tell homes and runners about their jobs. The others learn when we leave.
NOW_WITHIN_S = 10.0


class Leaving:
    """Drains the cluster. It continues after a restart, and whether or not the admin's command still waits."""

    def __init__(
        self,
        rpc: Rpc,
        database: Database,
        home: Home,
        runner: Runner,
        leave_overlay: Callable[[], Awaitable[None]],
        changed: Callable[[], None],
    ) -> None:
        self._me = rpc.me
        self._leave_overlay = leave_overlay
        self._database = database
        self._home = home
        self._runner = runner
        self._changed = changed
        self._tasks = Tasks()
        self._deadline: float | None = None
        self._saying_goodbye = False
        self.under_way = bool(database.counter("leaving"))
        home.limits.set_leaving(self.under_way)
        rpc.serve(LEAVE, self._asked)

    def start(self) -> None:
        if self.under_way:
            self._tasks.start(self._drain(), "drain")

    async def close(self) -> None:
        await self._tasks.close()

    def _set(self, under_way: bool) -> None:
        self._database.set_counter("leaving", under_way)
        self.under_way = under_way
        self._home.limits.set_leaving(under_way)
        self._changed()

    def _unfinished(self) -> list[str]:
        return list(dict.fromkeys(self._home.jobs.unsettled_ids() + self._runner.jobs()))

    async def _drain(self) -> None:
        while self._unfinished() and not (self._deadline and monotonic() > self._deadline):
            await asyncio.sleep(0.25)
        self._saying_goodbye = True
        await self._leave_overlay()
        self._deadline = None
        self._saying_goodbye = False
        self._set(False)
        log.info("left the overlay")

    async def _asked(self, asked: Asked[Leave]) -> Remaining:
        if asked.body.how == "stay":
            if self._saying_goodbye:
                raise LidcError(
                    "it is too late to stay: the agent has said goodbye; ask for a new invitation"
                )
            self._tasks.cancel("drain")
            self._deadline = None
            self._set(False)
        elif asked.body.how != "watch":
            self._set(True)
            if asked.body.how == "now":
                self._deadline = monotonic() + NOW_WITHIN_S
                self._home.cancel_all(f"cancelled, because {self._me} left the overlay")
                self._runner.hand_back()
            self.start()
        await self._tasks.join("drain", HOLD_S)
        jobs = self._unfinished() if self.under_way else []
        return Remaining(self.under_way, len(jobs), tuple(jobs[:MAX_LISTED]))
