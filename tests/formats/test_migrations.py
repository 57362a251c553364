import sqlite3
from contextlib import closing

import pytest

from lidc_agent import LidcError
from lidc_agent.folder import settings
from lidc_agent.host import storage
from lidc_agent.lake import blobs


async def test_each_format_is_migrated_once_and_then_refused_by_the_older_version(world, monkeypatch):
    a, steps = await world.org("a"), []
    job = await a.client().wait(await a.client().submit("work"))
    await a.kill()
    with monkeypatch.context() as newer:
        newer.setattr(
            storage, "MIGRATIONS", (*storage.MIGRATIONS, "ALTER TABLE counters RENAME value TO value")
        )
        newer.setattr(blobs, "MIGRATIONS", (*blobs.MIGRATIONS, steps.append))
        newer.setattr(
            settings, "MIGRATIONS", (*settings.MIGRATIONS, lambda data: data.update(timezone="Asia/Tokyo"))
        )
        for _ in range(2):
            await a.start()
            assert ((await a.client().status(job)).state, a.folder.settings.timezone) == (
                "Completed",
                "Asia/Tokyo",
            )
            await a.kill()
    assert steps == [a.folder.lake]
    with pytest.raises(LidcError, match=r"agent\.db has format \d, from a newer lidc-agent"):
        await a.start()
    with pytest.raises(LidcError, match=r"lake has format \d, from a newer lidc-agent"):
        blobs.migrate(a.folder.lake, a.disk)


def test_a_migration_that_fails_leaves_the_database_as_it_was(tmp_path, monkeypatch):
    storage.Storage().database(path := tmp_path / "agent.db").close()
    with closing(sqlite3.connect(path)) as connection:
        before = list(connection.iterdump())
        monkeypatch.setattr(
            storage, "MIGRATIONS", (*storage.MIGRATIONS, "DROP TABLE jobs; DROP TABLE absent")
        )
        with pytest.raises(LidcError, match="no such table"):
            storage.Storage().database(path)
        assert list(connection.iterdump()) == before


def test_every_commit_is_synced(tmp_path):
    with closing(storage.Storage().database(tmp_path / "agent.db")) as database:
        assert (database.value("PRAGMA journal_mode"), database.value("PRAGMA synchronous")) == ("wal", 2)
