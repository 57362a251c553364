"""The options by which commands choose jobs."""

from dataclasses import dataclass

import click

from lidc_agent.cli import moments
from lidc_agent.cli.output import stacked
from lidc_agent.client.jobs.filters import build_filter, read_states
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.protocol.control import HereFilter
from lidc_agent.protocol.jobs import JobFilter

filter_options = stacked(
    click.option("--state", "states", metavar="STATE", multiple=True, help="Only in this state."),
    click.option("--app", metavar="APP", help="Only of this app."),
    click.option("--name", metavar="GLOB", help="Only with such a name, as in 'align-*'."),
    click.option("--label", "labels", metavar="KEY[=VALUE]", multiple=True, help="Only with this label."),
    click.option("--batch", metavar="ID", help="Only the jobs that this batch's samples have now."),
    click.option("--since", metavar="WHEN", callback=moments.past, help="A date such as 2026-01-31, or 2h."),
)
here_options = stacked(
    click.option("--here", is_flag=True, help="For the admin: every org's jobs on this cluster."),
    click.option("--org", metavar="ORG", help="With --here: only of this org."),
    click.option("--user", metavar="USER[@ORG]", help="With --here: only of this user."),
    click.option("--backend-id", metavar="ID", help="With --here: that Slurm job, pod or Kubernetes Job."),
)


@dataclass(frozen=True)
class Filters:
    states: tuple[str, ...] = ()
    app: str | None = None
    name: str | None = None
    labels: tuple[str, ...] = ()
    batch: str | None = None
    since: float | None = None
    here: bool = False
    org: str | None = None
    user: str | None = None
    backend_id: str | None = None

    def __post_init__(self) -> None:
        # An unset shell variable must not turn a filter into none.
        for name in ("app", "name", "batch", "org", "user", "backend_id"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise UsageError(f"--{name.replace('_', '-')} is empty")
        if not all(map(str.strip, self.states)):
            raise UsageError("--state is empty")
        read_states(self.states)
        if not self.here and (self.org or self.user or self.backend_id):
            raise UsageError("--org, --user and --backend-id go with --here")
        if self.here and (self.name or self.labels or self.batch):
            raise UsageError(
                "--name, --label and --batch do not go with --here, since only a job's home keeps those"
            )

    async def of_user(self, session: Session) -> JobFilter:
        return await build_filter(
            session, self.states, self.app, self.name, self.labels, self.batch, self.since
        )

    def of_cluster(self, ids: tuple[str, ...] = ()) -> HereFilter:
        if not all(map(str.strip, ids)):
            raise UsageError("a job's id is empty")
        app, org, user, backend_id = (
            (text or "").strip() for text in (self.app, self.org, self.user, self.backend_id)
        )
        jobs = tuple(text.strip().lower() for text in ids)
        return HereFilter(jobs, read_states(self.states), app, org, user, backend_id, self.since)
