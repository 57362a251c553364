"""Declares what the lake must know about the jobs whose outputs it stores under jobs/. The home implements it."""

from typing import NamedTuple, Protocol

from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.terms import Rule


class ShortLog(NamedTuple):
    text: bytes
    # What its job's inputs require of a cluster.
    require: str


class Lineage(Protocol):
    def batches_of(self, job_id: str) -> tuple[str, ...]:
        """The batches that the job belongs to. Its outputs stay while any job waits to read one of them."""

    def short_log(self, path: str, owner: Principal) -> ShortLog | None:
        """The log at this path, if it is that user's and is still kept in its job's record."""

    def require_of(self, path: str, sample: str = "") -> Rule | None:
        """The --require that a job with none of its own inherits by reading the dataset at this path.

        If the path is a batch's, `sample` is the only one that the job reads.
        """
