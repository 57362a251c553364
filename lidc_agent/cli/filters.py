"""The options by which commands choose jobs."""

from dataclasses import dataclass

import click

from lidc_agent.cli import moments
from lidc_agent.cli.output import stacked
from lidc_agent.errors import UsageError
from lidc_agent.protocol.control import HereFilter
from lidc_agent.protocol.jobs import STATES, State


def _states(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> tuple[State, ...]:
    known = {state.lower(): state for state in STATES}
    words = [word for text in given for word in text.lower().replace(",", " ").split()]
    if given and not words:
        raise UsageError("--state is empty")
    for word in words:
        if word not in known:
            raise click.BadParameter(f"{word!r} is not one of {', '.join(STATES)}")
    return tuple(known[word] for word in words)


filter_options = stacked(
    click.option(
        "--state", "states", metavar="STATE", multiple=True, callback=_states, help="Only in this state."
    ),
    click.option("--app", metavar="APP", help="Only of this app."),
    click.option("--since", metavar="WHEN", callback=moments.past, help="A date such as 2026-01-31, or 2h."),
    click.option("--here", is_flag=True, help="For the admin: every org's jobs on this cluster."),
    click.option("--org", metavar="ORG", help="With --here: only of this org."),
    click.option("--user", metavar="USER[@ORG]", help="With --here: only of this user."),
    click.option("--backend-id", metavar="ID", help="With --here: that Slurm job, pod or Kubernetes Job."),
)


@dataclass(frozen=True)
class Filters:
    states: tuple[State, ...] = ()
    app: str | None = None
    since: float | None = None
    here: bool = False
    org: str | None = None
    user: str | None = None
    backend_id: str | None = None

    def __post_init__(self) -> None:
        # An unset shell variable must not turn a filter into none.
        for name in ("app", "org", "user", "backend_id"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise UsageError(f"--{name.replace('_', '-')} is empty")

    def of_cluster(self, ids: tuple[str, ...] = ()) -> HereFilter:
        if not all(map(str.strip, ids)):
            raise UsageError("a job's id is empty")
        app, org, user, backend_id = (
            (text or "").strip() for text in (self.app, self.org, self.user, self.backend_id)
        )
        jobs = tuple(text.strip().lower() for text in ids)
        return HereFilter(jobs, self.states, app, org, user, backend_id, self.since)
