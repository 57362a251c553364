"""Adds the record of a job that another agent once had, or this one before it was restored."""

from contextlib import suppress

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.home.events import Recovered
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.job import JobRecord
from lidc_agent.home.lifecycle import step
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.store.replicas import ReplicaStore


class Adoption:
    def __init__(
        self, jobs: JobStore, batches: BatchStore, replicas: ReplicaStore, inputs: Inputs, epochs: Epochs
    ) -> None:
        self.replicas = replicas
        self._jobs = jobs
        self._batches = batches
        self._inputs = inputs
        self._epochs = epochs

    def adopt(self, job: JobRecord, reason: str) -> JobRecord:
        needs: set[str] = set()
        if job.final and (job.result or (job.log and not job.log_text)):
            job = replace(job, reason=f"{job.reason[:3000]}; its files were lost with its home")
        with suppress(LidcError):  # An input may be gone, and the job be running all the same.
            needs = set() if job.final else self._inputs.needs(job)
        job = step(job, Recovered(reason, self._epochs.charge(job.id).epoch), self._jobs.now())
        with self._jobs.transaction():
            self._batches.adopt(job)
            self._jobs.add(job, needs)
        return job
