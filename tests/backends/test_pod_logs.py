import pytest

from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.kubernetes.logs import ROTATED, LogWriter
from lidc_agent.backends.kubernetes.manifest import FIRST_LINE

LINES = [b"one\n", b"\n", b"2030-01-01T00:00:00Z looks stamped\n", b"\xff no end"]
STREAM = b"".join(b"2030-01-01T12:00:00.%09dZ %s" % pair for pair in enumerate(LINES))


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_a_log_that_breaks_off_anywhere_and_comes_again_is_whole_and_never_shrinks(tmp_path, chunk):
    for cut in range(len(STREAM) + 1):
        workspace, sizes = Workspace(tmp_path / str(cut)), []
        workspace.root.mkdir()
        for stream in (STREAM[:cut], STREAM):
            writer = LogWriter(workspace)
            for start in range(0, len(stream), chunk):
                writer.write(stream[start : start + chunk])
                sizes.append(workspace.log.stat().st_size)
        assert (workspace.log.read_bytes(), sizes) == (b"".join(LINES), sorted(sizes)), cut


def test_a_log_is_taken_up_at_the_right_instant_whatever_the_nodes_time_zone(tmp_path):
    summer, winter = (
        b"2030-10-27T02:59:00.000000001+02:00 one\n",
        b"2030-10-27T02:01:00.000000002+01:00 two\n",
    )
    LogWriter(workspace := Workspace(tmp_path)).write(summer)
    again = LogWriter(workspace)
    assert again.since == b"2030-10-27T00:59:00.000000001Z"
    again.write(summer + winter)
    assert workspace.log.read_bytes() == b"one\ntwo\n"


def stamped(*lines):
    return b"".join(b"2030-01-01T12:00:00.%09dZ %s" % line for line in lines)


FIRST = (1, f"{FIRST_LINE}\n".encode())


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    ("streams", "log"),
    [
        ([[FIRST], [FIRST, (2, b"a\n")], [FIRST, (2, b"a\n"), (3, b"b")]], b"a\nb"),
        ([[FIRST, (2, b"a\n")], [(2, b"a\n"), (3, b"b\n")]], b"a\nb\n"),
        ([[], [FIRST]], b""),
        ([[FIRST, (1, b"a\n")], [FIRST, (1, b"a\n"), (1, b"b\n")]], b"a\nb\n"),
        ([[FIRST, (2, b"a\n"), (2, b"b")], [FIRST, (2, b"a\n"), (2, b"b\n"), (2, b"c\n")]], b"a\nb\nc\n"),
        ([[FIRST, (2, b"a\n")], [(9, b"z\n")], [(9, b"z\n")]], b"a\n" + ROTATED + b"z\n"),
        ([[FIRST, (2, b"half a line")], [(9, b"z")], [(9, b"z")]], b"half a line\n" + ROTATED + b"z"),
        ([[(9, b"z")], [(9, b"z\n")]], ROTATED + b"z\n"),
        ([[FIRST, (2, b"a\n")], []], b"a\n" + ROTATED),
    ],
)
def test_a_gap_is_noted_once_where_a_stream_does_not_join_up_with_the_log(tmp_path, chunk, streams, log):
    workspace = Workspace(tmp_path)
    for stream in (stamped(*lines) for lines in streams):
        writer = LogWriter(workspace, has_first_line=True)
        for start in range(0, len(stream), chunk):
            writer.write(stream[start : start + chunk])
    writer.finish()
    assert workspace.log.read_bytes() == log


@pytest.mark.parametrize("chunk", [1, 1000])
def test_a_nodes_complaint_that_the_container_is_gone_is_no_rotation(tmp_path, chunk):
    workspace, complaint = Workspace(tmp_path), b"unable to retrieve container logs for containerd://61a9"
    LogWriter(workspace, has_first_line=True).write(stamped(FIRST, (2, b"a\n")))
    writer = LogWriter(workspace, has_first_line=True)
    for start in range(0, len(complaint), chunk):
        writer.write(complaint[start : start + chunk])
    writer.finish()
    assert (workspace.log.read_bytes(), writer.got_error) == (b"a\n", True)
