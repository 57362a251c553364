"""`lidc groups --matrix`, which needs no agent."""

import pytest


@pytest.fixture
def matrix(tmp_path):
    (path := tmp_path / "rtts.csv").write_text(",a,b,c\na,,0.003,0.09\nb,,,0.09\nc,,,\n")
    return str(path)


@pytest.mark.parametrize("method", ["auto", "landmark", "relative", "markov"])
def test_each_method_groups_a_matrix_in_its_unit(sites, matrix, method):
    found = sites.folder("none").json("groups", "--matrix", matrix, "--unit", "s", "--method", method)
    assert sorted(found["groups"]) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("flags", ["--within 10", "--unit hours", "--method nearest"])
def test_a_wrong_flag_is_named(sites, matrix, flags):
    words = flags.split()
    assert words[-2] in sites.folder("none").lidc("groups", "--matrix", matrix, *words, status=2).stderr
