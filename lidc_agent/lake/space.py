"""Counts the bytes in the lake, and compares them with storage quotas and with the free space on the disk."""

import shutil
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.errors import NoRoom
from lidc_agent.matching.policy import PolicySet
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.units import MIB, format_size

# Left free for the database, so that a full lake refuses data and damages nothing.
HEADROOM_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Account:
    """Who answers for stored bytes. `org` and `user` say whose quota they count against.

    `authority` is the user who put them, or for a copy their origin. Stored bytes are reused only under the same
    authority. Otherwise anyone who knew a file's hashes could claim to upload it, and so get a copy.
    """

    authority: Principal
    org: Org
    user: str = ""

    @staticmethod
    def of(owner: Principal) -> "Account":
        return Account(owner, owner.org, owner.name)


@dataclass(frozen=True)
class Excess:
    """How many bytes must be evicted, and the message to refuse with if they cannot be."""

    size_bytes: int
    # If given, only evicting the copies of this org (by its key) and this user helps.
    org: str | None
    user: str | None
    message: str


class Space:
    def __init__(
        self,
        root: Path,
        me: Principal,
        cache_bytes: Callable[[], int | None],
        policies: Callable[[], PolicySet],
    ) -> None:
        self._root = root
        self._me = me
        self._cache_bytes = cache_bytes
        self._policies = policies
        # By an org's key and a user. The user None has the org's total.
        self._used: Counter[tuple[str, str | None]] = Counter()
        # What transfers under way have yet to write.
        self.owed: dict[Hashable, int] = {}

    @property
    def stored_bytes(self) -> int:
        return sum(size for (_, user), size in self._used.items() if user is None)

    @property
    def cache_bytes(self) -> int:
        limit = self._cache_bytes()
        return shutil.disk_usage(self._root).total // 4 if limit is None else limit

    def count(self, org: str, user: str, size_bytes: int) -> None:
        self._used[org, None] += size_bytes
        self._used[org, user] += size_bytes

    def over_quota(self, account: Account, size_bytes: int) -> Excess | None:
        accept, key = self._policies()(account.org).accept, account.org.key
        quotas = {None: accept.quota, account.user: accept.user_quota} if accept else {}
        for user, quota in quotas.items():
            most, used = quota.storage_mib, self._used[key, user]
            if most is not None and user != "" and used + size_bytes > most * MIB:
                message = (
                    f"{format_size(size_bytes)} more would take {user + '@' if user else ''}{account.org.name} "
                    f"over its storage quota of {format_size(most * MIB)} at {self._me}"
                )
                hint = "; `lidc data ls` and `lidc data rm` make room" if account.user else ""
                return Excess(used + size_bytes - most * MIB, key, user, message + hint)
        return None

    def over_disk(self, size_bytes: int) -> Excess | None:
        over = size_bytes + sum(self.owed.values()) + HEADROOM_BYTES - shutil.disk_usage(self._root).free
        message = f"the lake of {self._me} has no room for {format_size(size_bytes)}: its disk is full"
        return Excess(over, None, None, message) if over > 0 else None


def check_disk(path: Path, size_bytes: int, whose: str) -> None:
    if size_bytes + HEADROOM_BYTES // 2 > shutil.disk_usage(path).free:
        raise NoRoom(
            f"{whose} has no room for {format_size(size_bytes)}" if size_bytes else f"{whose} is full"
        )
