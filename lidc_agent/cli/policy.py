"""`lidc policy`."""

import asyncio
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from lidc_agent import classad
from lidc_agent.cli.connect import chosen_folder, in_session, reload_agent
from lidc_agent.cli.output import dir_option, json_option, show, show_json, show_table, tell
from lidc_agent.cli.request import job_options, read_job, split_pair
from lidc_agent.cli.verdicts import show_verdicts, verdict_json
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.host.clock import Host
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.jobs import DECLARED


@click.group()
def policy() -> None:
    """Check, try and publish policies."""


@policy.command()
@json_option
@dir_option
def check(as_json: bool) -> None:
    """Name each mistake in policies/ by file and line.

    Besides wrong syntax and keys, it finds attributes that no cluster declares, or that are of another type.
    """
    from lidc_agent.admin.membership import stored_view
    from lidc_agent.admin.policy_check import (
        attribute_mistakes,
        own_vocabulary,
        unknown_names,
        unused_bookings,
    )
    from lidc_agent.folder.watched import toml_files
    from lidc_agent.matching.policy import PolicyFile
    from lidc_agent.matching.policyfile import read_policy
    from lidc_agent.matching.vocabulary import vocabulary

    folder, problems = chosen_folder(), []
    view, paths, files = stored_view(folder, Host()), toml_files(folder.policies), dict[Path, PolicyFile]()
    for path in paths:
        try:
            files[path] = read_policy(path, view.org)
        except LidcError as error:
            problems.append(str(error))
    own = own_vocabulary(folder, list(files.values()))
    anywhere = own | vocabulary(cluster.profile.attributes for cluster in view.clusters.values())
    # The running agent also knows the attributes that partners show only to us.
    if folder.agent_is_running():
        anywhere |= in_session(lambda session: session.call(DECLARED, Nothing())).kinds
    for warning in (*unknown_names(folder, files), *unused_bookings(folder, files)):
        tell(f"warning: {warning}")
    for path, file in files.items():
        problems += attribute_mistakes(path, own, anywhere)
        if file.org and file.org not in view.members:
            named = [org.name for org in view.members if org.key == file.org.key]
            advice = (
                f"that key is of {named[0]}, so call it {named[0]}.toml"
                if named
                else "no member has that key"
            )
            tell(f"warning: {path} has no effect now: {advice}")
    if as_json:
        show_json({"files": [str(path) for path in paths], "problems": problems})
    else:
        for line in problems or [f"No mistakes in {len(paths)} polic{'y' if len(paths) == 1 else 'ies'}."]:
            show(line)
    sys.exit(bool(problems))


@policy.command()
@click.argument("user", metavar="USER[@ORG]")
@job_options
@click.option(
    "--group", metavar="NAME", multiple=True, help="A group that the other org has put the user in."
)
@click.option(
    "--at", metavar="WHEN", help="A time here, such as 'Sat 14:30' or '2030-06-30 14:30'. Default: now."
)
def test(user: str, group: tuple[str, ...], at: str | None, as_json: bool, **typed: Any) -> None:
    """Say what a user's request would get at this cluster if it were idle. Needs no running agent.

    For one of our own users, it also says where [send] lets the job go. Exits 1 if everything says no.
    """
    from lidc_agent.admin.policy_test import try_request
    from lidc_agent.matching.quotas import bounds

    folder = chosen_folder()
    found = asyncio.run(try_request(folder, user, group, read_job(**typed), at, Host()))
    accept = found.accept
    terms = accept and {"quota": bounds(accept.quota), "user_quota": bounds(accept.user_quota)}
    if as_json:
        share = {"share": accept.share or 1} if accept else {}
        show_json({"clusters": list(map(verdict_json, found.verdicts))} | (terms or {}) | share)
    else:
        show_verdicts(found.verdicts)
        if accept and terms:
            show()
            rows = [(key, ", ".join(words) or "none") for key, words in terms.items()]
            show_table([*rows, ("share", f"{accept.share or 1:g}")])
    sys.exit(all(verdict.side for verdict in found.verdicts))


@policy.command()
@dir_option
def publish() -> None:
    """Make this folder's partners, [send] terms, groups and blocks bind all our org's agents.

    From then on, this agent publishes each edit by itself, until another takes over with this command.
    """
    from lidc_agent.admin.keys import issuer_of
    from lidc_agent.admin.membership import stored_view
    from lidc_agent.admin.org_policy import OrgPolicyStore
    from lidc_agent.admin.policies import stored_policy_set

    folder, host = chosen_folder(), Host()
    issuer, policy_set = (
        issuer_of(folder, stored_view(folder, host)),
        stored_policy_set(folder, host, with_org_policy=False),
    )
    with closing(folder.database()) as database:
        store = OrgPolicyStore(database, host)
        before = {partner.org for partner in store.held.org_policy.partners} if store.held else set()
        store.publish(policy_set, issuer)
    running = reload_agent(folder)
    names = ", ".join(org.name for org in policy_set.partners) or "none"
    show(f"Published for all agents of {policy_set.own.name}. Partners: {names}.")
    if dropped := before - {*policy_set.partners, policy_set.own}:
        tell(
            f"No longer partners, since this folder has no file for them: {', '.join(o.name for o in dropped)}."
        )
    tell(
        "[accept] stays with each cluster."
        + ("" if running else " The others hear of it once this agent runs.")
    )


@policy.command("eval", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("expr")
@click.option("--my", metavar="KEY=EXPR", multiple=True, help="An attribute of MY.")
@click.option("--target", metavar="KEY=EXPR", multiple=True, help="An attribute of TARGET.")
@json_option
@dir_option
def evaluate(expr: str, my: tuple[str, ...], target: tuple[str, ...], as_json: bool) -> None:
    """Evaluate a ClassAd expression. It needs no agent, and exits 0 for any value, `error` too."""
    value = classad.parse(expr).evaluate(_ad("--my", my), _ad("--target", target))
    if as_json:
        show_json(classad.to_json(value))
    else:
        show(classad.unparse(value))


def _ad(flag: str, pairs: tuple[str, ...]) -> classad.Ad:
    attributes = {}
    for key, text in map(split_pair, pairs):
        try:
            attributes[key.strip()] = classad.parse(text)
        except UsageError as error:
            raise UsageError(f"{flag} {key}: {error}") from None
    host = Host()
    return classad.Ad(attributes, classad.AbsTime(int(host.now()), host.utc_offset_s()))
