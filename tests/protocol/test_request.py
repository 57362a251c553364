import pytest

from lidc_agent.errors import UsageError
from lidc_agent.net.name import text_of
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.request import Request, Submission, parse_uri, read_request, request_name

BLAST = Request("BLAST", cpu=6, memory_mib=4096)


@pytest.mark.parametrize(
    "rest",
    [
        "app=BLAST/cpu=6&mem=4",
        "mem=4&cpu=6&app=BLAST",
        "app%3DBLAST/cpu%3D6%26mem%3D4",
        "mem%3d4%26cpu%3d6%26app%3dBLAST",
        "APP=BLAST&Cpu=6&MEM=4096MiB&",
        "app=BLAST/cpu=6/mem=4.0/",
    ],
)
def test_every_spelling_of_a_name_is_the_same_request(rest):
    assert parse_uri(f"/ndn/k8s/compute/{rest}") == BLAST


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("%2Fndn%2Fk8s%2Fdata%2Fa%2Fx%2Fv%3D2", "/ndn/k8s/data/a/x/v=2"),
        ("/ndn/k8s/data/a/x", "/ndn/k8s/data/a/x"),
        ("lake:a/refs/x", "lake:a/refs/x"),
        ("a%26b%20c+d", "a&b c+d"),
    ],
)
def test_the_flat_form_carries_parameters(typed, value):
    assert parse_uri(f"/ndn/k8s/compute/app=BLAST&query={typed}&v=1").params == {
        "query": (value,),
        "v": ("1",),
    }


def test_the_canonical_name_has_sorted_keys_and_no_parameters():
    request = Request("BLAST", "2.12", {"query": ("private",)}, 6, 1536, 100, 1)
    name = request_name(request)
    assert list(map(text_of, name[3:])) == ["app=BLAST@2.12", "cpu=6&disk=100MiB&gpu=1&mem=1536MiB"]
    assert list(map(text_of, request_name(BLAST)[3:])) == ["app=BLAST", "cpu=6&mem=4"]
    assert read_request(name, Submission(params=request.params)) == request


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("cpu=2", "must give app=NAME once"),
        ("app=a&app=b", "must give app=NAME once"),
        ("app=BLAST&cpu=two", "cpu: 'two' is not a whole number"),
        ("app=BLAST&cpu=0", "cpu: it cannot be zero"),
        ("app=BLAST&mem=4&mem=5", "mem: it is given twice"),
        ("app=BLAST&mem=4gigs", "mem: the size '4gigs' has an unknown unit"),
        ("app=BLAST&disk=4", "disk: the size '4' needs a unit"),
        ("app=BLAST&query", "'query' in the name is not KEY=VALUE"),
        ("app=a%20b", "not the name of an app"),
        ("app=BLAST&query=caf%E9", "the escapes in .caf%E9. are not UTF-8"),
    ],
)
def test_a_bad_name_is_refused_with_the_place_and_the_cause(rest, cause):
    with pytest.raises(UsageError, match=cause):
        parse_uri(f"/ndn/k8s/compute/{rest}")


def test_every_spelling_of_a_dataset_is_the_same_name():
    name = DataName("a", "refs/é x", 3)
    assert {DataName.parse(text) for text in ("a/refs/é x@3", "lake:a/refs/é x@3", str(name))} == {name}
    for bad in ("a", "a/../b", "/etc/passwd", "/ndn/k8s/data/a/%2E%2E/b", "lake:a//b"):
        with pytest.raises(UsageError, match="not the name of a dataset"):
            DataName.parse(bad)
