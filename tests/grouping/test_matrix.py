import pytest

from lidc_agent import LidcError
from lidc_agent.grouping.matrix import read_matrix

NAMED = "host,a,b,c\na,0,1.5,30\nb,1.5,0,\nc,30,,0\n"
TIMES = [[0, 1.5, 30], [1.5, 0, 0], [30, 0, 0]]


@pytest.fixture
def read(tmp_path):
    def read(text, unit="ms"):
        (tmp_path / "m.csv").write_bytes(text.encode())
        matrix = read_matrix(tmp_path / "m.csv", unit)
        return matrix.names, matrix.times_ms

    return read


@pytest.mark.parametrize(
    "text",
    [
        NAMED,
        "\ufeff" + NAMED.replace("\n", "\r\n"),
        NAMED.replace(",", "\t"),
        NAMED.replace(",", ";").replace(".", ","),
        NAMED.replace(",", " , ").replace("host", ""),
        "Round trips, March\n\n" + NAMED + "\n,,,\nSource: our own pings\n",
        "a,b,c\n0,1.5,30\n1.5,0,NA\n30,-,0",
        "a,0,1.5,30\nb,1.5,0,\nc,30,,0",
        "a b c\na  0 1.5 30\nb 1.5 0 nan\nc 30 nan 0",
        'host,C,A,B\n"a",0.03 s,0,"1,5"\nb,,1500us,0\nc,0,30 ms,',
        ",host,a,b,c,\n,a,0,1.5,30,\n,b,1.5,0,,\n,c,30,,0,\n",
    ],
)
def test_a_matrix_as_people_save_it(read, text):
    assert read(text) == (["a", "b", "c"], TIMES)


@pytest.mark.parametrize(
    "text",
    ["0,1.5,30\n1.5,0,\n30,,0", ",0,1,2\n0,0,1.5,30\n1,1.5,0,\n2,30,,0", "0,1,2\n0,1.5,30\n1.5,0,\n30,,0"],
)
def test_hosts_without_names_are_numbered_from_0(read, text):
    assert read(text) == (["0", "1", "2"], TIMES)


def test_a_triangle_and_a_unit(read):
    assert read("0\n0.5\t0\n1\t2\t0", "s")[1] == [[0, 0, 0], [500, 0, 0], [1000, 2000, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it has no times"),
        ("a,b\nx,y", "it has no times"),
        ("0,1,5\n1,0,6", "2 rows and 3 columns"),
        ("a,b,10\na,c,20\nb,c,5\nc,d,1", "two rows have the name 'a'"),
        (NAMED.replace("1.5,30", "fast,30"), "line 2: 'fast' is not a time"),
        (NAMED.replace("1.5,30", "-2,30"), "line 2: '-2' is not a time"),
        (NAMED.replace("1.5,30", "1e999,30"), "is not a time"),
        (NAMED.replace("\nc,", "\nd,"), "the row 'd' has no column"),
        (NAMED.replace("c,30,,0\n", ""), "2 rows and 3 columns"),
    ],
)
def test_what_is_wrong_is_named(read, text, cause):
    with pytest.raises(LidcError, match=cause):
        read(text)
