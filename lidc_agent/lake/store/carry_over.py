"""What a restore takes from the database that it replaces, so that going back to a backup widens nobody's access.

The backup's datasets come back, but a share that was taken back since then does not, and nor does a version's number
become free again. The replaced database is attached as `present`.
"""

from msgspec.structs import replace

from lidc_agent.host.storage import Database
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.data import JOBS, UPLOADS
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.lake import Access

# A removed dataset leaves a row with no content under its last number, unless it was a job's.
_WAS_REMOVED = f"""
    SELECT NOT EXISTS (
        SELECT 1 FROM present.versions AS later JOIN main.versions AS earlier USING (path, version)
        WHERE path = ?1 AND later.content IS NOT NULL AND earlier.content IS NOT NULL)
    AND (?1 GLOB '{JOBS}/*' OR ?1 GLOB '{UPLOADS}/*' OR EXISTS (SELECT 1 FROM present.versions WHERE path = ?1))"""
_USED_NUMBERS = f"""
    INSERT INTO main.versions SELECT path, max(version), x'', NULL FROM present.versions AS later
    WHERE NOT (path GLOB '{JOBS}/*' OR path GLOB '{UPLOADS}/*') GROUP BY path
    HAVING max(version) > (SELECT coalesce(max(version), 0) FROM main.versions WHERE path = later.path)"""


def restrictions(database: Database) -> None:
    """A dataset that was removed since the backup comes back private, as the removal may be what is being undone."""
    for path, stored in database.execute("SELECT path, access FROM main.datasets").fetchall():
        earlier = decode(stored, Access)
        if database.value(_WAS_REMOVED, path):
            later = Access()
        else:
            later = decode(
                database.value("SELECT access FROM present.datasets WHERE path = ?", path) or stored, Access
            )
        if (access := _narrowest(earlier, later)) != earlier:
            database.execute("UPDATE main.datasets SET access = ? WHERE path = ?", encode(access), path)


def version_numbers(database: Database) -> None:
    database.execute(_USED_NUMBERS)


def withdrawals(database: Database, me: Principal) -> None:
    """A cluster that holds a copy may not have read them yet."""
    database.execute(
        "REPLACE INTO main.withdrawals SELECT * FROM present.withdrawals WHERE keeper = ?", me.uid
    )
    latest = database.value("SELECT max(number) FROM main.withdrawals WHERE keeper = ?", me.uid) or 0
    counter = f"withdrawals of {me.uid}"
    database.set_counter(counter, max(latest, database.counter(counter)))


def _narrowest(earlier: Access, later: Access) -> Access:
    """Readers whom both admit, under the later constraint if there is one."""
    orgs = dict.fromkeys((*earlier.orgs, *later.orgs))
    users = dict.fromkeys((*earlier.users, *later.users))
    return replace(
        earlier,
        public=earlier.public and later.public,
        orgs=tuple(org for org in orgs if _admits(earlier, org) and _admits(later, org)),
        users=tuple(user for user in users if _admits(earlier, user) and _admits(later, user)),
        require=later.require or earlier.require,
    )


def _admits(access: Access, reader: Org | Principal) -> bool:
    if isinstance(reader, Org):
        return access.public or reader in access.orgs
    return access.public or reader in access.users or (reader.org in access.orgs and not reader.is_guest)
