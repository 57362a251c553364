"""Readers, checks and seeds for the files that admins edit, and for the record beside a user's results."""

import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path

import msgspec

from lidc_agent.apps import definition
from lidc_agent.client.results import result_folder
from lidc_agent.errors import LidcError
from lidc_agent.folder import settings
from lidc_agent.matching import policyfile
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.policy_digest import policy_digest
from lidc_agent.matching.rules import guard_of
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.identity import Org
from lidc_agent.tomlfile import TomlFile

OWN, KEY = Org("a", "sha256:" + "a" * 64), "sha256:" + "b" * 64
JOB = "abcdef-abcdefghijklmnop"


@contextmanager
def _saved(name, data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        yield path


def apps():
    return [
        path.read_bytes() for path in sorted(Path(definition.__file__).with_name("shipped").glob("*.toml"))
    ]


def read_app(data):
    with _saved("app.toml", data) as path:
        return definition.read_app(path)


def check_app(app, data):
    """Peers can read its offer, and one that imports its definition gets the same app."""
    assert repr(decode(encode(app.offer), type(app.offer))) == repr(app.offer)
    assert definition.parse_app(app.definition()).offer.digest == app.offer.digest


def policies():
    texts = (
        '[send]\napps = ["BLAST"]\nusers = ["ann"]\nrequire = [{ expr = "TARGET.Cpus > 1" }]\n',
        '[accept]\nshare = 3\nquota.cpu = 8\nquota.mem = "4GiB"\nuser_quota.jobs = 2\n',
        'barred_users = ["eve"]\n[accept]\ninherit = false\n'
        'require = [{ expr = "TARGET.RequestCpus < 4", private = true }, { hours = "Mon-Fri 08:00-18:00" }]\n',
        '[accept]\nslurm.account = "guests"\nkubernetes.priority_class = "low"\n[accept.show]\nCountry = "DE"\n',
    )
    return [f'key = "{KEY}"\n{text}'.encode() for text in texts]


def read_policy(data):
    with _saved("b.toml", data) as path:
        return policyfile.read_policy(path, OWN)


def check_policy(file, data):
    """Only a table opens a direction, and what is sent to peers can be read there."""
    policy, written = PolicySet(OWN, {"b": file})(file.org), tomllib.loads(data.decode("utf-8-sig"))
    assert (bool(policy.send), bool(policy.accept)) == ("send" in written, "accept" in written)
    for gate in (*policy.send, *([policy.accept.gate] if policy.accept else ())):
        assert guard_of(decode(encode(gate), type(gate))).gate == gate
    assert policy_digest(file) == policy_digest(read_policy(data + b"\n# A comment.\n"))


def settings_files():
    return [
        b'format = 1\nlisten = "0.0.0.0:6363"\naddresses = ["[::1]:6363"]\nsandbox = true\nstandby = "spare"\n',
        b'timezone = "UTC"\n[resources]\ncpu = 4\nmem = "8GiB"\ntime = "2h"\ndefault_time = "1h"\n'
        b'[lake]\ncache = "1GiB"\nkeep_jobs = "30d"\nin_place = ["/data"]\n[attributes]\nCountry = "DE"\n',
        b'backend = "slurm"\n[folders]\nwork = "/scratch"\n[slurm]\npartition = "short"\n',
        b'backend = "kubernetes"\n[kubernetes]\nnamespace = "lidc"\n[http]\nlisten = "127.0.0.1:8080"\n',
    ]


def read_settings(data):
    with _saved("lidc.toml", data) as path:
        return settings.read_settings(TomlFile(path))


def check_settings(found, data):
    """Quantities are parsed again when the agent uses them, and must not fail only then."""
    offered, lake = found.resources, found.lake
    numbers = (offered.max_runtime_s, offered.default_runtime_s, lake.cache_bytes, lake.keep_jobs_s)
    assert all(number is None or number >= 0 for number in (*numbers, *offered.amounts.values()))


def result_records():
    outputs = {"a/out.txt": result_folder.Output(3, "sha256:00"), "b": result_folder.Output(0, "", True)}
    record = result_folder.Record(JOB, "BLAST", request={"params": {"k": ["1"]}}, outputs=outputs)
    return [msgspec.json.encode(record)]


def read_result_record(data):
    """A damaged record is passed over, which counts here as a refusal."""
    with _saved(f".lidc-job-{JOB}.json", data) as path:
        for record in result_folder.read_records(path.parent):
            return record
    raise LidcError("it was passed over")


def check_result_record(record, data):
    """lidc replaces and removes the files that a record names, so all must be inside the folder."""
    assert record.job == JOB
    assert all(path[0] != "/" and ".." not in path.split("/") for path in record.outputs)
