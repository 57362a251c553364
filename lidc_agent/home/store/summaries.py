"""A narrow row for each job, by which lists are filtered, short ids are looked up and a batch's use is summed up.

A job's record has kilobytes, and decoding 100,000 of them takes many seconds. Scanning this table takes hundredths.
`JobStore` writes and removes a job's row together with its record.
"""

import msgspec

from lidc_agent.home.batches.sizing import Use, use_of
from lidc_agent.home.job import JobRecord
from lidc_agent.host.storage import Database
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import JobFilter
from lidc_agent.protocol.request import Request

FILLED_AT_ONCE = 5000
_INSERT = (
    "INSERT INTO job_summaries (number, owner, app, name, labels, submitted_at) VALUES (?, ?, ?, ?, ?, ?)"
)


class _RecordHead(msgspec.Struct):
    """The fields of a JobRecord that its row is made from."""

    request: Request = Request("")
    submitted_at: float = 0.0


class JobSummaries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, number: int, job: JobRecord) -> None:
        self._database.execute(_INSERT, number, job.owner.uid, *_columns(job.request), job.submitted_at)

    def note_use(self, job: JobRecord) -> None:
        """For a sample's job, when it ends."""
        if use := use_of(job):
            self._database.execute(
                f"UPDATE job_summaries SET ({', '.join(Use._fields)}) = (?, ?, ?, ?, ?, ?) "
                "WHERE number = (SELECT number FROM jobs WHERE id = ?)",
                *use,
                job.id,
            )

    def use_of_batch(self, batch_id: str) -> Use | None:
        """None unless one of its jobs has run and completed."""
        *use, completed = self._database.execute(
            "SELECT min(memory_mib), min(cpu), min(runtime_s), max(peak_mib), max(busy_cpus), max(ran_s), "
            "max(samples.state = 'Completed') FROM samples JOIN jobs ON jobs.id = samples.job "
            "JOIN job_summaries USING (number) WHERE batch = ? AND ran_s NOT NULL",
            batch_id,
        ).fetchone()
        return Use(*use) if completed else None

    def remove(self, number: int) -> None:
        self._database.execute("DELETE FROM job_summaries WHERE number = ?", number)

    def fill(self) -> None:
        """Add the rows of the jobs that release 0.1.0 stored. If this is interrupted, it goes on at the next start."""
        database, decoder = self._database, msgspec.msgpack.Decoder(_RecordHead)
        last = "(SELECT coalesce(max(number), 0) FROM job_summaries)"
        while database.value(f"SELECT 1 FROM jobs WHERE number > {last}"):
            query = f"SELECT number, owner, body FROM jobs WHERE number > {last} ORDER BY number LIMIT ?"
            with database.transaction(synced=False):
                for number, owner, body in database.execute(query, FILLED_AT_ONCE):
                    try:
                        head = decoder.decode(body)
                    except msgspec.DecodeError:  # Whoever reads the record reports that.
                        head = _RecordHead()
                    database.execute(_INSERT, number, owner, *_columns(head.request), head.submitted_at)

    def latest(self, owner: Principal, wanted: JobFilter, before: int | None, limit: int) -> list[int]:
        """The row numbers of the newest jobs that pass, the newest first."""
        conditions = _conditions(owner, wanted)
        if before is not None:
            conditions.append(("number < ?", (before,)))
        rows = self._database.execute(
            f"SELECT number FROM job_summaries WHERE {' AND '.join(text for text, _ in conditions)} "
            "ORDER BY number DESC LIMIT ?",
            *(value for _, values in conditions for value in values),
            limit,
        )
        return [number for (number,) in rows.fetchall()]

    def count(self, owner: Principal, wanted: JobFilter, start: int = 0) -> int:
        """How many jobs pass, from that row number on."""
        conditions = [("number >= ?", (start,)), *_conditions(owner, wanted)]
        query = (
            f"SELECT count(*) FROM job_summaries AS job WHERE {' AND '.join(text for text, _ in conditions)}"
        )
        return int(self._database.value(query, *(value for _, values in conditions for value in values)))

    def ids_beginning(self, owner: Principal, prefix: str, limit: int) -> list[str]:
        """The ids of the owner's jobs and batches that begin so, or whose part after the dash does."""
        found: dict[str, None] = {}
        for table, joined in (
            ("jobs", "jobs CROSS JOIN job_summaries AS own USING (number)"),
            ("batches", "batches AS own"),
        ):
            starts = [prefix, *(f"{tag}-{prefix}" for tag in self._tags(table))]
            for start in starts:
                query = (
                    f"SELECT id FROM {joined} WHERE id >= ?1 AND id < ?1 || '~' AND own.owner = ?2 LIMIT ?3"
                )
                found.update((one, None) for (one,) in self._database.execute(query, start, owner.uid, limit))
        return list(found)[:limit]

    def _tags(self, table: str) -> list[str]:
        """An agent that has taken over from a lost home has ids with more than one tag."""
        tags: list[str] = []
        query = f"SELECT substr(min(id), 1, 6) FROM {table} WHERE id > ?"
        while tag := self._database.value(query, f"{tags[-1]}~" if tags else ""):
            tags.append(tag)
        return tags


def _columns(request: Request) -> tuple[str, str, str]:
    """A label has no line break, so each is stored on a line of its own and found as a substring."""
    labels = "".join(f"\n{key}={value}" for key, value in request.labels.items())
    return f"{request.app}@{request.version}".lower(), request.name, labels and labels + "\n"


def _conditions(owner: Principal, wanted: JobFilter) -> list[tuple[str, tuple[object, ...]]]:
    found: list[tuple[str, tuple[object, ...]]] = [("owner = ?", (owner.uid,))]
    if wanted.since is not None:
        found.append(("submitted_at >= ?", (wanted.since,)))
    if "@" in wanted.app:
        found.append(("app = ?", (wanted.app.lower(),)))
    elif wanted.app:
        found.append(("instr(app, ?) = 1", (f"{wanted.app.lower()}@",)))
    if wanted.name:
        # A name may itself have brackets. The shell's [!a] is SQLite's [^a].
        glob = wanted.name.replace("[!", "[^")
        found.append(("name != '' AND (name = ? OR name GLOB ?)", (wanted.name, glob)))
    for label in wanted.labels:
        found.append(("instr(labels, ?)", (f"\n{label}\n" if "=" in label else f"\n{label}=",)))
    if wanted.batch:
        members = "SELECT jobs.number FROM samples JOIN jobs ON jobs.id = samples.job WHERE batch = ?"
        found.append((f"number IN ({members})", (wanted.batch,)))
    if wanted.search:
        by_id = "SELECT number FROM jobs WHERE instr(id, lower(?))"
        by_sample = (
            "SELECT jobs.number FROM samples CROSS JOIN jobs ON jobs.id = samples.job "
            "WHERE instr(lower(samples.name), lower(?))"
        )
        condition = f"(instr(lower(name), lower(?)) OR number IN ({by_id} UNION ALL {by_sample}))"
        found.append((condition, (wanted.search,) * 3))
    if wanted.states:
        # The index has the state, so the wide rows of `jobs` are not read.
        marks = ", ".join("?" * len(wanted.states))
        in_state = f"SELECT number FROM jobs INDEXED BY jobs_by_state WHERE state IN ({marks}) AND owner = ?"
        found.append((f"number IN ({in_state})", (*wanted.states, owner.uid)))
    return found
