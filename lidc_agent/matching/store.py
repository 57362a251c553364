"""The usage table, with a row for each ended attempt: "given" if it ran here, "received" if it was our user's.

`keep_jobs` folds old rows into `usage_totals`, which has a row for each hour. Every sum reads both tables.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.protocol.control import AttemptUsage, AttemptUsages, UsageQuery, UsageTotal
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.protocol.resources import Resources

# The counter that has the time before which rows may have been folded.
FOLDED_BEFORE = "usage folded before"
GROUPINGS = ("org", "user", "app", "cluster")
# How long a quota's sum is cached. New use is added to it at once, so a stale sum can only be too high.
_SUM_CACHED_S = 60
# A partner chooses the names of the users that it asks about.
MAX_CACHED_SUMS = 4096
_FOLDED_AT_ONCE = 200
_COLUMNS = "direction, key, org, cluster, user, app, ended_at, cpu_s, memory_mib_s, gpu_s"
# An hour's total counts as ending with its last attempt, so a quota never forgets any of it early.
_ALL_USAGE = f"(SELECT {_COLUMNS}, job, 0 AS jobs FROM usage UNION ALL SELECT {_COLUMNS}, NULL, jobs FROM usage_totals)"
# A job with several attempts keeps its rows. Folded, it would count as several jobs.
_FOLDABLE = (
    "rowid > ?1 AND rowid <= ?2 AND ended_at < ?3 "
    "AND (SELECT count(*) FROM usage AS other WHERE other.job = usage.job AND other.direction = usage.direction) = 1"
)
ATTEMPTS_PER_PAGE = 5000
_WANTED = "ended_at >= ?1 AND (?2 IS NULL OR ended_at < ?2) AND (?3 IS NULL OR direction = 'received' AND user = ?3)"


class Period(NamedTuple):
    """The usage with one org in one step of time."""

    start: float
    direction: Literal["given", "received"]
    org: str
    jobs: int
    cpu_hours: float
    memory_gib_hours: float
    gpu_hours: float


class UsageStore:
    """Records usage, and sums it for quotas and reports."""

    def __init__(self, database: Database, host: Host) -> None:
        self._database = database
        self._host = host
        self._sums: dict[tuple[Org, str, int], float] = {}
        self._summed_at = 0.0

    def add(
        self,
        direction: Literal["given", "received"],
        attempt: AttemptId,
        peer: Principal,
        owner: Principal,
        app: str,
        held: Resources,
        ran_s: float,
        ended_at: float,
        backend_id: str | None = None,
    ) -> None:
        """`peer` is the attempt's home if given, and its runner if received. Harmless to repeat."""
        who = peer.org.key, peer.org.name, str(peer), str(owner), app
        amounts = ended_at, held.cpu * ran_s, held.memory_mib * ran_s, held.gpu * ran_s
        with self._database.transaction(
            synced=False
        ):  # The commit of the attempt's end follows, and syncs it.
            added = self._database.execute(
                f"INSERT OR IGNORE INTO usage VALUES ({', '.join('?' * 13)})",
                *(direction, attempt.job, attempt.number, *who, *amounts, backend_id),
            )
        for key in self._sums if added.rowcount and direction == "given" else ():
            if key[0] == owner.org and key[1] in ("", owner.name):
                self._sums[key] += held.cpu * ran_s

    def fold(self, before: float) -> Iterator[None]:
        """Replace the rows of old attempts with totals for each hour. Yields after each small step."""
        database, row = self._database, 0
        page = (
            "SELECT max(n), min(ended_at) "
            "FROM (SELECT rowid AS n, ended_at FROM usage WHERE n > ? ORDER BY n LIMIT ?)"
        )
        while True:
            last_row, earliest = database.execute(page, row, _FOLDED_AT_ONCE).fetchone()
            if last_row is None or earliest >= before:
                return
            with database.transaction(synced=False):
                database.execute(
                    f"INSERT INTO usage_totals ({_COLUMNS}, hour, jobs) "
                    f"SELECT {_COLUMNS}, CAST(ended_at / 3600 AS INTEGER), 1 FROM usage WHERE {_FOLDABLE} "
                    "ON CONFLICT DO UPDATE SET ended_at = max(ended_at, excluded.ended_at), jobs = jobs + 1, "
                    "cpu_s = cpu_s + excluded.cpu_s, memory_mib_s = memory_mib_s + excluded.memory_mib_s, "
                    "gpu_s = gpu_s + excluded.gpu_s",
                    *(row, last_row, before),
                )
                database.execute(f"DELETE FROM usage WHERE {_FOLDABLE}", row, last_row, before)
                database.set_counter(FOLDED_BEFORE, max(database.counter(FOLDED_BEFORE), int(before) + 1))
            row = last_row
            yield

    def spent_cpu_s(self, org: Org, user: str, period_s: int) -> float:
        """Sum the attempts that ended here within the period, for one user or, if `user` is "", for the whole org."""
        now = self._host.now()
        if not 0 <= now - self._summed_at < _SUM_CACHED_S or len(self._sums) >= MAX_CACHED_SUMS:
            self._sums, self._summed_at = {}, now
        if (org, user, period_s) not in self._sums:
            self._sums[org, user, period_s] = self._database.value(
                f"SELECT total(cpu_s) FROM {_ALL_USAGE} WHERE direction = 'given' AND key = ? AND ended_at > ? "
                "AND (? OR user = ?)",
                *(org.key, now - period_s, not user, f"{user}@{org.name}"),
            )
        return self._sums[org, user, period_s]

    def over_time(self, since: float, step_s: int, user: str | None) -> list[Period]:
        """With a `user`, only what their jobs have received.

        A job counts in the step of its last attempt with that org, so the steps add up to what `report` says.
        """
        # The plus keeps SQLite to the index by job. With the one by direction, it would scan all rows for each row.
        is_last = (
            "NOT EXISTS (SELECT 1 FROM usage AS later WHERE later.job = one.job AND +later.direction = one.direction "
            "AND later.org = one.org AND later.ended_at > one.ended_at)"
        )
        rows = self._database.execute(
            "SELECT ?1 + ?2 * CAST((ended_at - ?1) / ?2 AS INTEGER) AS start, direction, org, "
            f"count(DISTINCT CASE WHEN {is_last} THEN job END) + coalesce(sum(jobs), 0), "
            f"total(cpu_s) / 3600, total(memory_mib_s) / 1024 / 3600, total(gpu_s) / 3600 "
            f"FROM {_ALL_USAGE} AS one "
            "WHERE ended_at >= ?1 AND (?3 IS NULL OR direction = 'received' AND user = ?3) "
            "GROUP BY start, direction, org ORDER BY start, direction, org",
            *(since, step_s, user),
        )
        return list(map(Period._make, rows))

    def report(self, query: UsageQuery, user: str | None = None) -> list[UsageTotal]:
        """With a `user`, only what their jobs have received."""
        grouped = [column for column in query.by if column in GROUPINGS]
        columns = ["direction", *grouped]
        listed = ", ".join(f"{column} COLLATE NOCASE" if column == "app" else column for column in columns)
        rows = self._database.execute(
            f"SELECT {', '.join(columns)}, count(DISTINCT job) + coalesce(sum(jobs), 0), "
            "total(cpu_s) / 3600, total(memory_mib_s) / 1024 / 3600, total(gpu_s) / 3600 "
            f"FROM {_ALL_USAGE} WHERE {_WANTED} GROUP BY {listed} ORDER BY {listed}",
            *(query.since, query.until, user),
        )
        return [
            UsageTotal(direction, dict(zip(grouped, group, strict=True)), jobs, cpu, memory, gpu)
            for direction, *group, jobs, cpu, memory, gpu in rows
        ]

    def attempts(self, query: UsageQuery, user: str | None = None) -> AttemptUsages:
        """A page of single attempts, in the order in which they were recorded."""
        rows = self._database.execute(
            "SELECT rowid, direction, job, attempt, org, cluster, user, app, backend_id, ended_at, "
            "cpu_s / 3600, memory_mib_s / 1024 / 3600, gpu_s / 3600 "
            f"FROM usage WHERE {_WANTED} AND rowid > ?4 ORDER BY rowid LIMIT ?5",
            *(query.since, query.until, user, query.after, ATTEMPTS_PER_PAGE),
        ).fetchall()
        last = rows[-1][0] if len(rows) == ATTEMPTS_PER_PAGE else None
        return AttemptUsages(tuple(AttemptUsage(*row[1:]) for row in rows), last)
