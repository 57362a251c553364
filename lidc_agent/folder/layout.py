"""Where things are in a folder, and the lock that keeps a second agent out of it."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.folder.pairing import Pairing
from lidc_agent.folder.settings import Settings, read_settings
from lidc_agent.folder.settings_changes import flattened
from lidc_agent.folder.store import read_format
from lidc_agent.host.database_check import DamagedDatabase, check_pages, size_of
from lidc_agent.host.mounts import NETWORK_FILESYSTEMS, filesystem_of
from lidc_agent.host.schema import MIGRATIONS
from lidc_agent.host.storage import Database, Storage
from lidc_agent.net.address import is_address
from lidc_agent.tomlfile import TomlFile
from lidc_agent.trust.keystore import Keystore

# A Unix socket's path may have 107 bytes on Linux, and 103 on macOS.
_LONGEST_SOCKET = 100
# Up to this size, the database's pages are checked before it is used. The agent checks a larger one as it runs.
CHECKED_AT_OPEN_BYTES = 128 * 2**20


class Folder:
    """The paths, keys, settings and database of an agent's or a user's folder."""

    def __init__(self, root: str | os.PathLike[str] | None = None, storage: Storage | None = None) -> None:
        if not (root := root or os.environ.get("LIDC_DIR")):
            from platformdirs import user_data_dir

            root = user_data_dir("lidc")
        self.root = Path(root).expanduser().resolve()
        self.storage = storage or Storage()
        self.settings_path = self.root / "lidc.toml"
        self.apps = self.root / "apps"
        self.policies = self.root / "policies"
        self._learnt = self.root / "known-agents"
        self.keystore = Keystore(self.root / "keys", self.storage)
        self.pages_are_checked = False
        self._holds_lock = False
        # `state` may be on each machine's own disk. This lock is for all the machines that share the folder.
        self._shared_lock = self.root / "running.lock"

    @cached_property
    def settings_file(self) -> TomlFile:
        self.require_set_up()
        return TomlFile(self.settings_path)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.settings_file)

    @property
    def state(self) -> Path:
        return self._placed(self.settings.folders.state)

    @property
    def lake(self) -> Path:
        return self._placed(self.settings.folders.lake)

    @property
    def work(self) -> Path:
        return self._placed(self.settings.folders.work)

    @property
    def socket(self) -> Path:
        """Always in a folder that only this account can enter."""
        path = self.state / "agent.sock"
        if len(bytes(path)) <= _LONGEST_SOCKET:
            return path
        return Path(f"/tmp/lidc-{os.getuid()}/{sha256(bytes(path)).hexdigest()[:24]}.sock")

    @property
    def agents(self) -> tuple[str, ...]:
        """For a user: the addresses in the settings, then those of the org's other agents."""
        learnt = self._learnt.read_text().split() if self.settings.agents and self._learnt.exists() else []
        return tuple(dict.fromkeys((*self.settings.agents, *learnt)))

    def learn_agents(self, addresses: tuple[str, ...]) -> None:
        text = "".join(f"{address}\n" for address in sorted(addresses) if is_address(address))
        with suppress(OSError):  # A folder that cannot be written still works.
            if text and not (self._learnt.exists() and self._learnt.read_text() == text):
                self.storage.write(self._learnt, text.encode())

    def require_set_up(self) -> None:
        if not self.settings_path.exists():
            raise LidcError(
                f"{self.root} is not set up; run `lidc init` or `lidc join TOKEN`, or name another folder with --dir"
            )

    @property
    def http_url(self) -> str | None:
        """Of the running agent, or of its last run."""
        try:
            return (self.state / "http.url").read_text().strip() if self.settings.http.listen else None
        except OSError:
            return None

    def remember_http_url(self, url: str) -> None:
        with suppress(OSError):  # A full disk must not keep the agent from starting.
            if url != self.http_url:
                self.storage.write(self.state / "http.url", f"{url}\n".encode())

    @property
    def last_isolation(self) -> str | None:
        """What the agent said of its jobs' isolation when it last started."""
        try:
            return (self.state / "isolation").read_text()
        except OSError:
            return None

    def remember_isolation(self, text: str) -> None:
        with suppress(OSError):
            if text != self.last_isolation:
                (self.state / "isolation").unlink(missing_ok=True)  # The write may fail on a full disk.
                self.storage.write(self.state / "isolation", text.encode())

    @property
    def last_settings(self) -> dict[str, str] | None:
        """The settings that are in force in the running agent, or were in its last run."""
        try:
            return dict(json.loads((self.state / "settings.json").read_bytes()))
        except (OSError, ValueError):
            return None

    def remember_settings(self) -> None:
        with suppress(OSError):
            if (in_force := flattened(self.settings)) != self.last_settings:
                (self.state / "settings.json").unlink(missing_ok=True)  # The write may fail on a full disk.
                self.storage.write(self.state / "settings.json", json.dumps(in_force).encode())

    def require_agent(self) -> None:
        if self.settings and not self.keystore.has("agent"):
            raise LidcError(f"{self.root} is a user's folder; this command is for an agent's, on its machine")

    @property
    def database_path(self) -> Path:
        return self.state / "agent.db"

    @property
    def suspicion_path(self) -> Path:
        """A file that says damage was seen. The running agent, and whoever opens the database next, then check it."""
        return self.state / "agent.db.suspect"

    @property
    def pairing(self) -> Pairing:
        key = self.keystore.identity("agent").key.der
        return Pairing(
            self.root / "database.json", self.database_path, self.lake / "format", key, self.storage
        )

    def database(self) -> Database:
        """Raises DamagedDatabase. A new database is made only for a folder that has never had one."""
        self.require_agent()
        make_private(self.state)
        if (kind := filesystem_of(self.state)).startswith(NETWORK_FILESYSTEMS):
            raise LidcError(
                f"{self.state} is on {kind}, where the agent's database is not safe; "
                f"in {self.settings_path}, set `state` under [folders] to a place on a local disk"
            )
        pairing = self.pairing
        if pairing.check():
            if read_format(self.database_path) < len(MIGRATIONS):
                self.refuse_under_older_agent()
            is_quick = size_of(self.database_path) <= CHECKED_AT_OPEN_BYTES
            if self.suspicion_path.exists():
                self.check_pages(thorough=True)
            elif is_quick and not self.pages_are_checked:
                self.check_pages()
        with ExitStack() as opened:
            database = self.storage.database(self.database_path)
            opened.callback(database.close)
            if not pairing.record_path.exists():
                pairing.save(database)
            opened.pop_all()
        return database

    def refuse_under_older_agent(self) -> None:
        """An agent that is running cannot use a database that we have migrated."""
        # Closing the lock's file would also release our own lock.
        if self._holds_lock or not self.agent_is_running():
            return
        if (self.state / "agent.lock").read_text() != str(len(MIGRATIONS)):
            raise LidcError(
                f"another version of lidc-agent is running on {self.root}; "
                "restart the agent from this version, or use that version's `lidc`"
            )

    def check_pages(self, thorough: bool = False) -> None:
        try:
            check_pages(self.database_path, thorough)
        except DamagedDatabase:
            self.suspect_database()
            raise
        if thorough:
            self.suspicion_path.unlink(missing_ok=True)
        self.pages_are_checked = True

    def suspect_database(self) -> None:
        with suppress(OSError):
            self.suspicion_path.touch()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The lock's file holds the database format that its holder uses."""
        make_private(self.state)
        with open(self.state / "agent.lock", "a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise LidcError(f"an agent is already running on {self.root}") from None
            # A full disk must not keep an agent from starting.
            with suppress(OSError):
                file.truncate(0)
                os.write(file.fileno(), b"%d" % len(MIGRATIONS))
            self._holds_lock = True
            try:
                with self.lock_out_other_machines():
                    yield
            finally:
                self._holds_lock = False

    @contextmanager
    def lock_out_other_machines(self) -> Iterator[None]:
        """Lock the shared folder. If the file system has no locks, a second agent still stops for lack of the
        database.
        """
        with ExitStack() as held:
            try:
                fcntl.lockf(held.enter_context(open(self._shared_lock, "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES) and error.filename is None:
                    record = self.pairing.record()
                    where = f" ({record.path} on {record.host})" if record else ""
                    raise LidcError(
                        f"an agent is already running on {self.root}, with a database of its own{where}. "
                        "Work there. To move it here, stop it, and then move all of its `state`, "
                        "or run `lidc restore FILE` with a backup"
                    ) from None
            yield

    def agent_is_running(self) -> bool:
        """True from an agent's first moment, before it answers. Asking does not take the lock."""
        try:
            with open(self.state / "agent.lock", "r+") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def _placed(self, setting: str) -> Path:
        return self.root / Path(setting).expanduser()


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_uid != os.getuid():
        raise LidcError(f"{folder} belongs to another account; run the agent as its owner")
    if found.st_mode & 0o077:
        folder.chmod(0o700)
