import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from lidc_agent.host.storage import Database, Storage
from tests.requirements import need_program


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


FAILING_SYNC = """
#include <errno.h>
#include <stdlib.h>
int fdatasync(int descriptor) { errno = EIO; return getenv("SYNC_FAILS") ? -1 : 0; }
int fsync(int descriptor) { return fdatasync(descriptor); }
"""
COMMIT_AND_CRASH = """
import os, pathlib
from lidc_agent.errors import WriteInDoubt
from lidc_agent.host.storage import Storage

database = Storage().database(pathlib.Path("db"))
os.environ["SYNC_FAILS"] = "1"
try:
    database.set_counter("first", 1)
except WriteInDoubt:
    print(database.counter("first"), flush=True)
del os.environ["SYNC_FAILS"]
{then}
os._exit(0)
"""


@pytest.mark.parametrize(("then", "found"), [("", 1), ("database.set_counter('second', 1)", 0)])
def test_a_commit_whose_sync_fails_comes_back_after_a_crash_unless_another_follows(tmp_path, then, found):
    (tmp_path / "sync.c").write_text(FAILING_SYNC)
    subprocess.run(
        [need_program("gcc"), "-shared", "-fPIC", "sync.c", "-o", "sync.so"], cwd=tmp_path, check=True
    )
    program = sys.executable, "-c", COMMIT_AND_CRASH.format(then=then)
    env = os.environ | {"LD_PRELOAD": str(tmp_path / "sync.so")}
    assert subprocess.check_output(program, cwd=tmp_path, env=env) == b"0\n"
    with closing(Storage().database(tmp_path / "db")) as database:
        assert database.counter("first") == found
