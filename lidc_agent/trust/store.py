"""The SQL for HTTP tokens, invitations and the certificate chains that this agent has issued."""

from lidc_agent.host.storage import Database


class TokenStore:
    """Encoded HTTP tokens, by the digest of their secrets."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, digest: bytes, token_id: str, user: str, expires_at: int, body: bytes) -> None:
        self._database.execute(
            "INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", digest, token_id, user, expires_at, body
        )

    def get(self, digest: bytes) -> bytes | None:
        body: bytes | None = self._database.value("SELECT body FROM tokens WHERE digest = ?", digest)
        return body

    def update(self, digest: bytes, body: bytes) -> None:
        self._database.execute("UPDATE tokens SET body = ? WHERE digest = ?", body, digest)

    def count(self, user: str) -> int:
        return int(self._database.value("SELECT count(*) FROM tokens WHERE user = ?", user))

    def unexpired(self, user: str | None, now: float) -> list[bytes]:
        """With None, those of every user."""
        query = "SELECT body FROM tokens WHERE user = coalesce(?, user) AND expires_at > ? ORDER BY rowid"
        return [body for (body,) in self._database.execute(query, user, now)]

    def delete(self, digest: bytes) -> None:
        self._database.execute("DELETE FROM tokens WHERE digest = ?", digest)

    def delete_expired(self, now: float) -> None:
        self._database.execute("DELETE FROM tokens WHERE expires_at <= ?", now)

    def pop(self, token_id: str, user: str | None) -> bytes | None:
        """Deletes and returns the token with this id, if it is the user's. With None, it may be anyone's."""
        query = "DELETE FROM tokens WHERE id = ? AND user = coalesce(?, user) RETURNING body"
        rows = self._database.execute(query, token_id, user).fetchall()
        return rows[0][0] if rows else None


class InvitationStore:
    """Encoded invitations, by the digest of their secrets, and encoded chains, by the name of their keys."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, digest: bytes, body: bytes) -> None:
        self._database.execute("INSERT INTO invitations VALUES (?, ?, NULL)", digest, body)

    def get(self, digest: bytes) -> tuple[bytes, bytes | None] | None:
        """The invitation, and the key that has used it."""
        row = self._database.execute(
            "SELECT body, used_by FROM invitations WHERE digest = ?", digest
        ).fetchone()
        return (row[0], row[1]) if row else None

    def by_digest(self) -> dict[bytes, bytes]:
        return dict(self._database.execute("SELECT digest, body FROM invitations").fetchall())

    def mark_used(self, digest: bytes, key: bytes) -> None:
        self._database.execute("UPDATE invitations SET used_by = ? WHERE digest = ?", key, digest)

    def delete(self, digest: bytes) -> None:
        self._database.execute("DELETE FROM invitations WHERE digest = ?", digest)

    def save_chain(self, key_name: bytes, body: bytes) -> None:
        self._database.execute("REPLACE INTO chains VALUES (?, ?)", key_name, body)

    def chain(self, key_name: bytes) -> bytes | None:
        body: bytes | None = self._database.value("SELECT body FROM chains WHERE key_name = ?", key_name)
        return body

    def chains(self) -> list[bytes]:
        return [body for (body,) in self._database.execute("SELECT body FROM chains")]
