"""The tables of withdrawals, ours and other agents', and of which datasets each cached copy belongs to."""

from collections.abc import Sequence

from lidc_agent.host.storage import Database
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Withdrawal

# The tag that matches every dataset. The permits of format 1 have it.
ANY = b""


class WithdrawalStore:
    def __init__(self, database: Database) -> None:
        self.transaction = database.transaction
        self._database = database
        self._execute = database.execute

    def known(self, origin: Principal) -> int:
        """We have all of that origin's withdrawals up to this number."""
        return self._database.counter(f"withdrawals of {origin.uid}")

    def since(self, origin: Principal, number: int, limit: int) -> list[Withdrawal]:
        query = "SELECT tag, number FROM withdrawals WHERE keeper = ? AND number > ? ORDER BY number LIMIT ?"
        return [Withdrawal(*row) for row in self._execute(query, origin.uid, number, limit)]

    def count(self, origin: Principal) -> int:
        return int(self._database.value("SELECT count(*) FROM withdrawals WHERE keeper = ?", origin.uid))

    def add(self, origin: Principal, withdrawals: Sequence[Withdrawal], up_to: int) -> None:
        # A copy that came without a permit, such as a job's outputs, may belong to any dataset.
        untagged = (
            "SELECT id, ?, 0 FROM contents WHERE authority = ? AND id NOT IN (SELECT content FROM copy_tags)"
        )
        self._execute(f"INSERT INTO copy_tags {untagged}", ANY, origin.uid)
        for withdrawal in withdrawals:
            self._execute(
                "REPLACE INTO withdrawals VALUES (?, ?, ?)", origin.uid, withdrawal.tag, withdrawal.number
            )
        self._database.set_counter(f"withdrawals of {origin.uid}", up_to)

    def clear(self, origin: Principal) -> None:
        self._execute("DELETE FROM withdrawals WHERE keeper = ?", origin.uid)

    def is_withdrawn_after(self, origin: Principal, tag: bytes, number: int) -> bool:
        query = "SELECT 1 FROM withdrawals WHERE keeper = ? AND tag IN (?, ?) AND number > ?"
        return bool(self._database.value(query, origin.uid, tag, ANY, number))

    def tag_copy(self, content: int, tag: bytes, number: int) -> None:
        query = "SELECT 1 FROM copy_tags WHERE content = ? AND tag = ? AND number >= ?"
        if not self._database.value(query, content, tag, number):
            with self.transaction():
                self._execute("DELETE FROM copy_tags WHERE content = ? AND tag = ?", content, ANY)
                self._execute("REPLACE INTO copy_tags VALUES (?, ?, ?)", content, tag, number)

    def withdrawn_copies(self) -> list[int]:
        query = (
            "SELECT id FROM copy_tags AS copy JOIN contents ON id = content WHERE NOT keepers AND copy.number < ("
            "SELECT max(number) FROM withdrawals WHERE keeper = authority AND tag IN (copy.tag, ?1)) "
            "UNION SELECT id FROM copy_tags AS copy JOIN contents ON id = content WHERE NOT keepers AND copy.tag = ?1 "
            "AND copy.number < (SELECT max(number) FROM withdrawals WHERE keeper = authority)"
        )
        return [content for (content,) in self._database.execute(query, ANY)]

    def remove_before(self, number: float) -> None:
        self._execute("DELETE FROM withdrawals WHERE number < ?", number)
        self._execute("DELETE FROM copy_tags WHERE content NOT IN (SELECT id FROM contents)")
