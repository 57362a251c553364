"""The jobs of a chaos run. Each program writes its own start down, so no agent is trusted to count."""

import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from lidc_agent import Job
from lidc_agent.protocol.jobs import FINAL
from lidc_agent.protocol.request import LEAST_LEASE_S


def options(random, home):
    """The keyword arguments of `Client.submit` for one job."""
    return {
        "retries": random.choice((0, 0, 0, 1, 2, 3)),
        "lease": random.choice((None, f"{LEAST_LEASE_S}s", f"{LEAST_LEASE_S}s")),
        # Left to itself a job mostly stays at home, where no link can fail it.
        "require": f'TARGET.Org != "{home}"' if random.random() < 0.8 else None,
    }


@dataclass(frozen=True)
class Start:
    """The line that a program notes as it starts, and later gives as its output."""

    token: str
    cluster: str
    attempt: int

    @staticmethod
    def parse(line, root):
        token, folder = line.split(maxsplit=1)
        org, _, attempt, *_ = Path(folder).relative_to(root).parts
        return Start(token, f"{org}/main", int(attempt.rpartition("-")[2]))


def read_starts(path, root):
    starts = defaultdict(list)
    for line in path.read_text().splitlines():
        start = Start.parse(line, root)
        starts[start.token].append(start)
    return dict(starts)


@dataclass
class Tracked:
    """One submission, and all that was seen of it from outside."""

    token: str
    home: str
    options: dict
    seconds: float = 0.0
    # None if the submission gave an error. The home may have taken the job all the same.
    id: str | None = None
    # Every answer since the first that was final.
    answers: list[Job] = field(default_factory=list)
    outputs: list[Start] = field(default_factory=list)
    # As its home tells it. It shows what the run exercised, and no check rests on it.
    history: str = ""

    @staticmethod
    def draw(random, token, homes):
        home = random.choice(homes)
        return Tracked(token, home, options(random, home), random.uniform(0, random.choice((0.1, 1, 1, 6))))

    def script(self, starts):
        line = f'echo {self.token} "$PWD"'
        return f"{line} >>{shlex.quote(str(starts))}; sleep {self.seconds:.2f}; {line} >token.out"

    def saw(self, job):
        if self.answers or (job.state in FINAL and not job.provisional):
            self.answers.append(job)
