"""Carries out the actions that `lifecycle` gives for each changed attempt.

It runs in a task of its own, after the commit. So no action ever runs inside a transaction, and an event that an
action gives is handled in a later round.
"""

from collections.abc import Awaitable, Callable

from lidc_agent.backends.interface import Exit
from lidc_agent.host.tasks import Tasks
from lidc_agent.runner.attempt import Attempt
from lidc_agent.runner.events import Event, Exited
from lidc_agent.runner.execution import Execution
from lidc_agent.runner.lifecycle import Action, actions
from lidc_agent.runner.reporter import Reporter
from lidc_agent.runner.results import Results
from lidc_agent.runner.staging import Staging
from lidc_agent.runner.store import AttemptStore

# Does an action's I/O, and returns the event that it ends with, if there is one.
Worker = Callable[[Attempt], Awaitable[Event | None]]


class Driver:
    def __init__(
        self,
        attempts: AttemptStore,
        staging: Staging,
        execution: Execution,
        results: Results,
        reporter: Reporter,
    ) -> None:
        self._attempts = attempts
        self._reporter = reporter
        self._tasks = Tasks()
        self._workers: dict[Action, Worker] = {
            Action.STAGE: staging.stage,
            Action.ABORT: self._abort,
            Action.LAUNCH: execution.launch,
            Action.FOLLOW: execution.follow,
            Action.CANCEL: execution.cancel,
            Action.WITHDRAW: execution.withdraw,
            Action.DESCRIBE: results.describe,
            Action.CLEAN_UP: results.clean_up,
        }

    def start(self) -> None:
        """The outbox begins with every unsettled attempt, so this also takes up those from before a restart."""
        self._act_on_changes()
        self._tasks.start(self._run())

    async def close(self) -> None:
        await self._tasks.close()

    async def _run(self) -> None:
        while True:
            await self._attempts.wait_for_changes()
            self._act_on_changes()

    def _act_on_changes(self) -> None:
        for attempt in self._attempts.take_changes():
            for action in actions(attempt):
                if action is Action.REPORT_NEWS:
                    self._reporter.send_news(attempt)
                elif action is Action.REPORT_ENDING:
                    self._reporter.send_ending(attempt)
                else:
                    self._tasks.start(self._carry_out(action, attempt), (action, attempt.id))

    async def _carry_out(self, action: Action, attempt: Attempt) -> None:
        if event := await self._workers[action](attempt):
            await self._attempts.record(attempt.id, event)

    async def _abort(self, attempt: Attempt) -> Event:
        """Wait for the staging to end, so that nothing is still writing when the workspace is removed."""
        self._tasks.cancel((Action.STAGE, attempt.id))
        await self._tasks.join((Action.STAGE, attempt.id))
        return Exited(Exit("cancelled", "stopped at its home's request"))
