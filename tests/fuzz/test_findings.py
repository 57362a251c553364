"""Inputs that once got through a parser, or past its limits."""

import tracemalloc

import msgpack
import pytest
from msgspec import to_builtins

from lidc_agent.protocol.calls import Envelope
from lidc_agent.protocol.codec import Malformed, decode
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.request import parse_uri
from lidc_agent.trust.certificate import Certificate, issue
from lidc_agent.trust.keys import Untrusted
from tests.fuzz.models import example
from tests.fuzz.seeds import credential
from tests.fuzz.targets import TARGETS
from tests.orgs import NOW


def test_a_path_that_ends_like_a_version_is_not_shown_as_one():
    name = DataName.parse("/ndn/k8s/data/a/x@1")
    assert DataName.parse(name.short) == name == DataName("a", "x@1")
    assert DataName("a", "x@1", 2).short == "a/x@1@2"


@pytest.mark.parametrize("change", [{"path": ""}, {"path": "x/.."}, {"path": "x\0"}, {"version": 10**15}])
def test_a_manifest_must_have_a_name_that_a_dataset_can_have(change):
    fields = to_builtins(example(Manifest), builtin_types=(bytes,))
    with pytest.raises(Malformed, match="a dataset cannot have"):
        decode(msgpack.packb(fields | change), Manifest)


@pytest.mark.parametrize("mark", ["on=", "unix=a b"])
def test_a_users_certificate_must_name_a_cluster_that_could_be_revoked(mark):
    user, issuer = credential("user"), credential("issuer")
    wire = issue(user.principal, user.key.public, issuer.key, issuer.identity.chain[0], NOW, mark=mark)
    with pytest.raises(Untrusted, match="names no cluster"):
        Certificate.parse(wire)


def test_arrays_that_only_claim_to_be_long_take_no_memory():
    body = (b"\xdc" + (8000).to_bytes(2)) * 900 + bytes(5300)
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            decode(body, Envelope)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**20


def test_a_message_that_is_nested_too_deep_is_refused():
    with pytest.raises(Malformed):
        decode(b"\x81\xa1x" + b"\x91" * 100_000 + b"\0", Envelope)


def test_a_number_may_follow_a_space_that_int_does_not_know():
    assert parse_uri("/ndn/k8s/compute/app=x&cpu=\x1f6").cpu == 6


@pytest.mark.parametrize(
    ("target", "text", "is_accepted"),
    [
        ("environments", "channels: [~nobody-here/x]\ndependencies: [a]", True),
        ("environments", 'channels: ["./a\\0"]\ndependencies: [a]', False),
        ("environments", 'dependencies: [a]\nvariables: {A: "\\ud800"}', False),
        ("locks", 'https://example.org/noarch/a.conda\n# variable A="\\u0000"', False),
        ("slurm", "jlidc-x-1|17|RUNNING|main|1-02:|-|\u00b2|None", True),
        ("slurm", "nn1|main|idle|0/4/0/4|1|0|N/A|gpu:\u00b2|gpu:0|", True),
    ],
)
def test_a_text_that_once_raised_is_read_or_refused(target, text, is_accepted):
    assert TARGETS[target](text.encode()) is is_accepted


async def test_a_file_whose_name_begins_with_a_tilde_can_be_an_input(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~draft.txt").write_text("kept")
    client = (await world.org("a")).client()
    job = await client.wait(await client.submit("work", {"input": "~draft.txt"}))
    assert [path.read_text() for path in await client.fetch(job, tmp_path / "out")] == ["kept"]


@pytest.mark.parametrize("text", ["-relTime(0)", "relTime(0) * -1", "relTime(1e15)", "absTime(0, 59)"])
def test_a_time_is_printed_as_text_that_gives_it_back(text):
    assert TARGETS["classads"](text.encode())


def test_a_deeply_nested_record_beside_results_is_passed_over():
    [record] = TARGETS["result-records"].seeds()
    assert not TARGETS["result-records"](record.replace(b'["1"]', b"[" * 100_000 + b"]" * 100_000))
