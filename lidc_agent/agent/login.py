"""A Unix socket that every account of a login node can reach. The kernel tells us which account connects."""

import grp
import os
import pwd
from collections.abc import Callable, Sequence
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.net.face import Face
from lidc_agent.net.sockets import listen_unix
from lidc_agent.protocol.identity import check_label


def account_of(uid: int, groups: Sequence[str]) -> str:
    """The account's name, if it is in one of the groups. Blocks, since accounts may be kept on a server."""
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        raise LidcError(f"the user id {uid} has no account") from None
    if not set(os.getgrouplist(account.pw_name, account.pw_gid)) & set(map(_group_id, groups)):
        raise LidcError(
            f"the account {account.pw_name} is not in the group {' or '.join(groups)}; ask the admin"
        )
    return check_label(account.pw_name, "a user")


def check_settings(folder: Folder) -> None:
    """Raises what would keep the agent from starting on this machine."""
    login, file = folder.settings.login, folder.settings_file
    if login is None:
        return
    for index, group in enumerate(login.groups):
        if _group_id(group) is None:
            raise file.error(f"this machine has no group {group!r}", "login", "groups", index)
    place = Path(login.socket).parent
    # systemd makes the socket's folder only while the agent runs.
    if os.path.exists(place) and place.stat().st_mode & 0o022:
        raise file.error(
            f"other accounts can write to {place}, and so could pose as the agent", "login", "socket"
        )


async def listen(folder: Folder, accept: Callable[[Face], None]) -> Callable[[], None]:
    login, file = folder.settings.login, folder.settings_file
    assert login
    try:
        check_settings(folder)
        return await listen_unix(Path(login.socket), accept, shared=True)
    except OSError as error:
        raise file.error(f"cannot listen there: {error.strerror or error}", "login", "socket") from None


def _group_id(name: str) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        return None
