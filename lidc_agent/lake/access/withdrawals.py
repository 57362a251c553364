"""Records which datasets have been *withdrawn*: removed, taken back from a reader, or given a new constraint.

Any holder of a copy honours a permit without asking the dataset's origin, so a withdrawal must reach the holders. The
origin numbers its withdrawals and announces the latest number in its profile. Every agent learns that number by
gossip, even one that was down. An agent that has copies then reads the origin's list (see `withdrawal_sync`).

A permit carries the number that was the latest when it was signed. If its dataset is withdrawn after that, the permit
is *void*: holders refuse it, and the origin checks again who may read. The list names each dataset by an opaque *tag*,
which tells nothing to an agent that never had a permit for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

from lidc_agent.host.clock import Host
from lidc_agent.lake.access.permits import PERMIT_S, Right
from lidc_agent.lake.store.withdrawals import ANY, WithdrawalStore
from lidc_agent.overlay.view import View
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Withdrawal
from lidc_agent.trust.chain import Credential

# The most withdrawals that we store for another agent, so that it cannot fill our disk. Past this, one entry that
# withdraws all its datasets replaces them.
MAX_KEPT = 100_000


class Withdrawals:
    def __init__(
        self, store: WithdrawalStore, view: View, me: Credential, host: Host, announce: Callable[[], None]
    ) -> None:
        self.known = store.known
        self.withdrawn_copies = store.withdrawn_copies
        self._store = store
        self._view = view
        self._host = host
        self._announce = announce
        self._salt = me.key.derive("tags of datasets").public.der

    @property
    def latest(self) -> int:
        """The number of our own latest withdrawal."""
        return self.known(self._view.me)

    def tag(self, path: str) -> bytes:
        return sha256(self._salt + path.encode()).digest()[:16]

    @contextmanager
    def withdrawing(self, path: str) -> Iterator[None]:
        """Withdraw one of our datasets, in one transaction with the change that the block makes."""
        # Numbers follow the clock, so that they still rise after a restore from a backup.
        number = max(self.latest + 1, int(self._host.now() * 1000))
        with self._store.transaction():
            yield
            self.note(self._view.me, [Withdrawal(self.tag(path), number)], number)
        self._announce()

    def since(self, number: int, limit: int) -> list[Withdrawal]:
        return self._store.since(self._view.me, number, limit)

    def announced(self, origin: Principal) -> int:
        cluster = self._view.clusters.get(origin)
        return cluster.profile.withdrawals if cluster else 0

    def note(self, origin: Principal, withdrawals: Sequence[Withdrawal], up_to: int) -> None:
        with self._store.transaction():
            self._store.add(origin, withdrawals, up_to)
            if origin != self._view.me and self._store.count(origin) > MAX_KEPT:
                up_to = max(up_to, self.announced(origin))
                self._store.clear(origin)
                self._store.add(origin, [Withdrawal(ANY, up_to)], up_to)

    def voids(self, right: Right) -> bool:
        """Until we have read an origin's latest withdrawals, we treat all its earlier permits as void."""
        if right.origin == self._view.me:
            return False
        announced, known = self.announced(right.origin), self.known(right.origin)
        if right.permit.withdrawals >= max(announced, known):
            return False
        if known < announced or right.permit.tag == ANY:
            return True
        return self._store.is_withdrawn_after(right.origin, right.permit.tag, right.permit.withdrawals)

    def note_copy(self, content: int, right: Right, number: int) -> None:
        """Record that we were allowed to hold this copy as of the origin's withdrawal with this number."""
        self._store.tag_copy(content, right.permit.tag, number)

    def tidy(self) -> None:
        """Forget withdrawals that are so old that every permit they made void has expired."""
        self._store.remove_before((self._host.now() - 2 * PERMIT_S) * 1000)
