"""Records which datasets have been *withdrawn*: removed, taken back from a reader, or given a new constraint.

Any holder of a copy honours an origin's permit without asking the origin, so a withdrawal must reach the holders.
The origin numbers its withdrawals, and announces the latest number in its profile. Every agent hears that by gossip,
also one that was down. An agent with copies then reads the origin's list (see `withdrawal_sync`).

A permit bears the latest number of its time. Once its dataset has been withdrawn, the permit is *void*: only the
origin, which looks again at who may read, honours it. The list names a dataset by a *tag*, which means nothing to an
agent that never had a permit for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

from lidc_agent.host.storage import Database
from lidc_agent.lake.access.permits import PERMIT_S, Right
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Withdrawal

# As a tag, it matches every dataset. The permits of format 1 have it.
ANY = b""
# Of one other origin. Past this, all that it kept until then counts as withdrawn, so that it cannot fill our disk.
MAX_KEPT = 100_000


class Withdrawals:
    def __init__(self, node: Node, database: Database, announce: Callable[[], None]) -> None:
        self._node = node
        self._database = database
        self._announce = announce
        self._salt = node.credential.key.derive("tags of datasets").public.der

    @property
    def latest(self) -> int:
        """The number of our own latest."""
        return self.known(self._node.me)

    def tag(self, path: str) -> bytes:
        return sha256(self._salt + path.encode()).digest()[:16]

    @contextmanager
    def making(self, path: str) -> Iterator[None]:
        """Withdraw one of our datasets, in one transaction with the change that the block makes."""
        # By the clock, so that numbers still rise after a restore from a backup.
        number = max(self.latest + 1, int(self._node.host.now() * 1000))
        with self._database.transaction():
            yield
            self.note(self._node.me, [Withdrawal(self.tag(path), number)], number)
        self._announce()

    def since(self, number: int, limit: int) -> list[Withdrawal]:
        query = "SELECT tag, number FROM withdrawals WHERE keeper = ? AND number > ? ORDER BY number LIMIT ?"
        return [Withdrawal(*row) for row in self._database.execute(query, self._node.me.uid, number, limit)]

    def known(self, origin: Principal) -> int:
        """Up to this number, we have all of that origin's."""
        return self._database.counter(f"withdrawals of {origin.uid}")

    def announced(self, origin: Principal) -> int:
        cluster = self._node.view.clusters.get(origin)
        return cluster.profile.withdrawals if cluster else 0

    def note(self, origin: Principal, withdrawals: Sequence[Withdrawal], up_to: int) -> None:
        execute = self._database.execute
        with self._database.transaction():
            # A copy that no permit brought, such as a job's outputs, may be of any dataset.
            untagged = "SELECT id, ?, 0 FROM contents WHERE authority = ? AND id NOT IN (SELECT content FROM copy_tags)"
            execute(f"INSERT INTO copy_tags {untagged}", ANY, origin.uid)
            for withdrawal in withdrawals:
                execute(
                    "REPLACE INTO withdrawals VALUES (?, ?, ?)", origin.uid, withdrawal.tag, withdrawal.number
                )
            count = "SELECT count(*) FROM withdrawals WHERE keeper = ?"
            if origin != self._node.me and self._database.value(count, origin.uid) > MAX_KEPT:
                up_to = max(up_to, self.announced(origin))
                execute("DELETE FROM withdrawals WHERE keeper = ?", origin.uid)
                execute("INSERT INTO withdrawals VALUES (?, ?, ?)", origin.uid, ANY, up_to)
            self._database.set_counter(f"withdrawals of {origin.uid}", up_to)

    def voids(self, right: Right) -> bool:
        """While we have yet to read an origin's latest withdrawals, any earlier permit of that origin may be void."""
        permit, announced = right.permit, self.announced(right.origin)
        if right.origin == self._node.me or permit.withdrawals >= max(
            announced, known := self.known(right.origin)
        ):
            return False
        if known < announced or permit.tag == ANY:
            return True
        query = "SELECT 1 FROM withdrawals WHERE keeper = ? AND tag IN (?, ?) AND number > ?"
        return bool(self._database.value(query, right.origin.uid, permit.tag, ANY, permit.withdrawals))

    def note_copy(self, content: int, right: Right, number: int) -> None:
        """The copy was good to hold as of the origin's withdrawal with this number."""
        execute = self._database.execute
        query = "SELECT 1 FROM copy_tags WHERE content = ? AND tag = ? AND number >= ?"
        if not self._database.value(query, content, right.permit.tag, number):
            with self._database.transaction():
                execute("DELETE FROM copy_tags WHERE content = ? AND tag = ?", content, ANY)
                execute("REPLACE INTO copy_tags VALUES (?, ?, ?)", content, right.permit.tag, number)

    def withdrawn_copies(self) -> list[int]:
        query = (
            "SELECT id FROM copy_tags AS copy JOIN contents ON id = content WHERE NOT keepers AND copy.number < ("
            "SELECT max(number) FROM withdrawals WHERE keeper = authority AND tag IN (copy.tag, ?1)) "
            "UNION SELECT id FROM copy_tags AS copy JOIN contents ON id = content WHERE NOT keepers AND copy.tag = ?1 "
            "AND copy.number < (SELECT max(number) FROM withdrawals WHERE keeper = authority)"
        )
        return [content for (content,) in self._database.execute(query, ANY)]

    def tidy(self) -> None:
        """By then every permit that a withdrawal made void has expired."""
        self._database.execute(
            "DELETE FROM withdrawals WHERE number < ?", (self._node.host.now() - 2 * PERMIT_S) * 1000
        )
        self._database.execute("DELETE FROM copy_tags WHERE content NOT IN (SELECT id FROM contents)")
