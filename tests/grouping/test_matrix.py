import pytest

from lidc_agent import LidcError
from lidc_agent.grouping.matrix import Matrix, read_matrix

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


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("table", [",12,30\n12,,4\n30,4,", ",12,30\n,,4\n,,", ",,\n12,,\n30,4,"])
@pytest.mark.parametrize("corner", [None, "", "host"])
@pytest.mark.parametrize("header", [False, True])
def test_an_empty_diagonal_loses_no_host(read, header, corner, table, separator):
    lines = table.split("\n")
    if corner is not None:
        lines = [f"{name},{line}" for name, line in zip("abc", lines, strict=True)]
    lines = ["a,b,c" if corner is None else f"{corner},a,b,c"] * header + lines
    matrix = Matrix(*read("\n".join(lines).replace(",", separator)))
    assert matrix.names == list("abc" if header or corner is not None else "012")
    assert [matrix.rtt_ms(0, 1), matrix.rtt_ms(0, 2), matrix.rtt_ms(1, 2)] == [12, 30, 4]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",a,b,c\na\nb,1\nc,2,3", "a b c"),
        ("Pings,,,\na,0,1,2\nb,1,0,3\nc,2,3,0", "a b c"),
        (",,,\n,0,1,2\n,1,0,3\n,2,3,0", "0 1 2"),
        (",1.5,30\n1.5,0,4\n30,4,0", "0 1 2"),
        (",101,102\n101,0,4\n102,4,0", "101 102"),
        ("host,101,102\n101,,4\n102,4,", "101 102"),
    ],
)
def test_names_times_titles_and_margins_are_told_apart(read, text, names):
    assert read(text)[0] == names.split()


def test_a_triangle_and_a_unit(read):
    assert read("0\n0.5\t0\n1\t2\t0", "s")[1] == [[0, 0, 0], [500, 0, 0], [1000, 2000, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it has no times"),
        ("a,b\nx,y", "it has no times"),
        ("0,1,5\n1,0,6", "2 rows and 3 columns"),
        ("0,2\n2,0\n5,6", "3 rows and 2 columns"),
        (",a,b,c\nb,1\nc,2,3", "names 3 columns and has 2 rows"),
        ("about 0,1.5,30\n1.5,0,4\n30,4,0", "line 1: 'about 0' is not a time"),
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
