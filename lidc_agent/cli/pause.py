"""`lidc pause` and `lidc resume`."""

import click

from lidc_agent.cli import moments
from lidc_agent.cli.connect import chosen_folder, in_session
from lidc_agent.cli.here import check_reason
from lidc_agent.cli.output import dir_option, local_time, show, tell
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.protocol import control
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.control import Pause


@click.command()
@click.option(
    "--from",
    "begin",
    metavar="WHEN",
    callback=moments.future,
    is_eager=True,
    help="Such as 18:00, 2h or a date.",
)
@click.option("--until", metavar="WHEN", callback=moments.end, help="Resume then. Default: at `lidc resume`.")
@click.option("--reason", metavar="TEXT", help="Every member of the overlay can read it.")
@click.option("--wait", is_flag=True, help="Return once the pause has begun and no job is left here.")
@dir_option
def pause(begin: float | None, until: float | None, reason: str | None, wait: bool) -> None:
    """Start no job here, and hand back those that are queued. Running jobs go on, and so do our users' elsewhere.

    With --from, take only jobs whose time limit ends before then. It replaces any earlier pause.
    """
    wanted = Pause(int(begin) if begin else None, int(until) if until else None, check_reason(reason))
    chosen_folder().require_agent()

    async def see_through(session: Session) -> None:
        state, told = await session.call(control.PAUSE, wanted), 0
        end = f"until {local_time(wanted.ends_at)}" if wanted.ends_at else "until `lidc resume`"
        if state.has_begun:
            show(f"Paused {end}.")
        else:
            show(f"Paused from {local_time(wanted.starts_at or 0)} {end}.")
            tell("Before it begins, only jobs whose time limit ends before the pause are taken.")
        while wait and (state.attempts or not state.has_begun):
            if state.attempts not in (0, told):
                tell(f"Waiting for {state.attempts}; `lidc jobs --here --state Running` lists them.")
            state, told = await session.call(control.WATCH_PAUSE, Nothing()), state.attempts
            if state.pause is None:
                raise LidcError("the pause ended before the cluster was empty")
        if wait:
            show("No job runs or waits here.")

    in_session(see_through, "agent")


@click.command()
@dir_option
def resume() -> None:
    """End a pause, or call off one that is planned."""
    chosen_folder().require_agent()
    before = in_session(lambda session: session.call(control.RESUME, Nothing()), "agent")
    show("This cluster takes jobs again." if before.pause else "This cluster was not paused.")
