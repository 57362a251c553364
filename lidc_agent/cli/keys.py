"""`lidc revoke` and `lidc keys`."""

import os
import sys
from pathlib import Path

import click

from lidc_agent.admin import keys as folder_keys
from lidc_agent.cli.connect import chosen_folder, reload_agent
from lidc_agent.cli.output import dir_option, show, tell
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import Host
from lidc_agent.net.name import to_uri
from lidc_agent.trust.chain import format_time
from lidc_agent.trust.safebag import safe_bag

_root_option = click.option(
    "--root", type=click.Path(dir_okay=False, path_type=Path), help="The root key, if it is kept elsewhere."
)


@click.command()
@click.option("--user", metavar="NAME", help="One of our users. Their unfinished jobs are cancelled.")
@click.option("--cluster", metavar="NAME", help="One of our clusters, with the users that it has certified.")
@click.option("--force", is_flag=True, help="For a user whom another of our clusters has certified.")
@dir_option
def revoke(user: str | None, cluster: str | None, force: bool) -> None:
    """Take back every certificate of a user or cluster of our org, throughout the overlay.

    Only a new invitation lets that name back in. For another org or its users, use `lidc deny`.
    """
    folder = chosen_folder()
    if user is not None and cluster is None:
        folder_keys.revoke_user(folder, user, Host(), force)
        show(f"Revoked the user {user}.")
    elif cluster is not None and user is None:
        dependants = folder_keys.revoke_cluster(folder, cluster, Host())
        show(f"Revoked the cluster {cluster}. Users whom it has certified need new invitations.")
        if dependants:
            tell(f"It had certified {', '.join(map(str, dependants))}, which must be invited again.")
    else:
        raise UsageError("give one of --user and --cluster")
    _spread(folder)


@click.group()
def keys() -> None:
    """Export your own key, or use the org's root key to rotate it or to make an issuer."""


@keys.command()
@_root_option
@dir_option
def rotate(root: Path | None) -> None:
    """Replace the root key by a new one, in the same file. The org's fingerprint stays, and so do its certificates."""
    folder = chosen_folder()
    kept = folder_keys.rotate(folder, root, Host())
    show(
        f"The new root key is in {root or folder.keystore.key_path('root')}. The old one can certify nothing more."
    )
    tell(f"Still trusted: {', '.join(kept)}. If one of these is not ours, run `lidc revoke --cluster NAME`.")
    _spread(folder)


@keys.command()
@_root_option
@dir_option
def issue(root: Path | None) -> None:
    """Give this agent an issuing key, or renew it. With one, it can invite, renew, revoke and publish."""
    folder = chosen_folder()
    issuer = folder_keys.make_issuer(folder, root, Host())
    reload_agent(folder)
    show(f"{issuer.principal} can certify users and clusters until {format_time(issuer.not_after)}.")


@keys.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@dir_option
def export(file: Path) -> None:
    """Write your user key and its certificate to FILE, for `ndnsec import`.

    The key is encrypted with a passphrase, which is asked for or, with no terminal, read from stdin.
    """
    folder = chosen_folder()
    folder.require_set_up()
    credential = folder.keystore.credential("user")
    if file.exists():
        raise LidcError(f"{file} exists; name a new file")
    if sys.stdin.isatty():
        passphrase = click.prompt("Passphrase", hide_input=True, confirmation_prompt=True, err=True)
    else:
        passphrase = sys.stdin.readline(1000).rstrip("\r\n")
    if not passphrase:
        raise UsageError("the key needs a passphrase; with no terminal, give it as a line on stdin")
    folder.storage.write(file, safe_bag(credential, os.fsencode(passphrase)))
    show(to_uri(credential.principal.prefix))
    tell(f"That is the identity which `ndnsec import {file}` makes.")


def _spread(folder: Folder) -> None:
    if not reload_agent(folder):
        tell("The agent is not running, so the overlay hears of this only when you start it.")
