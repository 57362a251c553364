"""Decides from Slurm's reasons whether a pending job can ever start. No I/O and no clock.

One sample proves nothing. Slurm shows a reason for a moment while it tries each partition, and for a job in several
it shows only the last one's. Recent versions also show InvalidAccount until their first backfill.
"""

import re

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit
from lidc_agent.backends.slurm.jobs import Listed

# For how long every sample must give a hopeless reason, if that is certain to be about the whole job, and if not.
CERTAIN_AFTER_S, DOUBTFUL_AFTER_S = 5.0, 600.0
_WORDS = {"Resources": "its nodes are busy", "Priority": "other jobs come first"}
_DOUBTFUL = ("InvalidAccount", "InvalidQOS")
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|MaxMemPerLimit|(Account|QOS)NotAllowed|not permitted"
    r"|Invalid(Account|QOS)|QOSMin|Max\w+Per(Job|Node)|launch failed requeued held"
)


def in_words(reason: str) -> str:
    return f"{_WORDS.get(reason, 'Slurm keeps it waiting')} ({reason})"


class Patience:
    """Watches one job's reasons."""

    def __init__(self) -> None:
        self.hopeless_since: float | None = None

    def verdict(self, job: Listed, now: float) -> Exit | None:
        """How the attempt ends, if it is time to give up."""
        if job.state != "PENDING" or not _HOPELESS.search(job.reason):
            self.hopeless_since = None
            return None
        self.hopeless_since = since = self.hopeless_since or now
        if "," in job.partition or job.reason in _DOUBTFUL:
            given_up = Exit("withdrawn", f"Slurm does not seem able to start the job ({job.reason})")
            return given_up if now - since >= DOUBTFUL_AFTER_S else None
        if now - since < CERTAIN_AFTER_S:
            return None
        return endings.for_the_admin(f"Slurm will never start the job as it was submitted ({job.reason})")
