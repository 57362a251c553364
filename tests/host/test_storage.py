import sqlite3
import threading
from contextlib import closing

from lidc_agent.host.storage import Database


def test_a_new_database_opens_while_another_program_is_making_it(tmp_path):
    with closing(
        sqlite3.connect(tmp_path / "agent.db", isolation_level=None, check_same_thread=False)
    ) as other:
        other.execute("PRAGMA auto_vacuum = INCREMENTAL")
        other.execute("BEGIN IMMEDIATE")
        finishing = threading.Timer(0.2, other.commit)
        finishing.start()
        with closing(Database(tmp_path / "agent.db", "FULL")) as database:
            assert database.value("PRAGMA journal_mode") == "wal"
        finishing.join()
