"""An index, in memory, of the jobs that are at a runner or waiting for inputs. `JobStore` keeps it current."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lidc_agent.home.job import Attempt, JobRecord
from lidc_agent.protocol.identity import Principal


class AwaitingInputs(NamedTuple):
    owner: Principal
    app: str
    submitted_at: float


class ActiveJobs:
    def __init__(self) -> None:
        self.awaiting_inputs: dict[str, AwaitingInputs] = {}
        self._jobs: dict[str, JobRecord] = {}
        self._by_runner: dict[Principal, dict[str, JobRecord]] = {}

    def get(self, job_id: str) -> JobRecord | None:
        return self._jobs.get(job_id)

    def runners(self) -> set[Principal]:
        return set(self._by_runner)

    def granted_to(self, runner: Principal) -> Iterator[tuple[JobRecord, Attempt]]:
        """Each job whose current attempt is at that runner."""
        return ((job, attempt) for job, attempt in self.attempts_at(runner) if attempt is job.attempt)

    def attempts_at(self, runner: Principal) -> Iterator[tuple[JobRecord, Attempt]]:
        """Spare attempts too."""
        for job in self._by_runner.get(runner, {}).values():
            yield from ((job, attempt) for attempt in job.unended if attempt.runner == runner)

    def count_by_runner(self) -> Counter[Principal]:
        return Counter(job.attempt.runner for job in self._jobs.values() if job.attempt)

    def update(self, job: JobRecord) -> None:
        before = self._jobs.pop(job.id, None)
        for runner in {attempt.runner for attempt in before.unended} if before else ():
            del self._by_runner[runner][job.id]
            if not self._by_runner[runner]:
                del self._by_runner[runner]
        self.awaiting_inputs.pop(job.id, None)
        if job.final:
            return
        for attempt in job.unended:
            self._jobs[job.id] = job
            self._by_runner.setdefault(attempt.runner, {})[job.id] = job
        if job.awaits and not job.attempt:
            self.awaiting_inputs[job.id] = AwaitingInputs(job.owner, job.request.app, job.submitted_at)
