import pytest

from lidc_agent.errors import UsageError
from lidc_agent.units import GIB, MIB, format_duration, format_size, parse_duration, parse_mib, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4GiB", 4 * GIB),
        ("4g", 4 * GIB),
        ("4Gi", 4 * GIB),
        (" 512 MB ", 512_000_000),
        (".5k", 512),
        ("0B", 0),
    ],
)
def test_sizes_are_read_as_typed(text, size):
    assert parse_size(text) == size


def test_mebibytes_round_up():
    assert [parse_mib(text) for text in ("1B", "1MiB", "1GB")] == [1, 1, 954]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("4", "needs a unit"),
        ("4 gigs", "unknown unit"),
        ("-1GiB", "not a size"),
        ("1,5GiB", "not a size"),
        ("", "not a size"),
        ("9999PiB", "too large"),
    ],
)
def test_a_bad_size_is_refused_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1.5H", 5400), ("1d12h", 129600), ("2 hours 5 min", 7500), ("0.1s", 1)],
)
def test_times_are_read_as_typed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("1-00:00:00", "1d"),
        ("2-12", "2d12h"),
        ("0-1:30", "90m"),
        ("01-02:03:04", "1d2h3m4s"),
        ("1:30:00", "90m"),
        ("168:00:00", "7d"),
        ("00:00:05", "5s"),
    ],
)
def test_times_are_read_as_slurm_spells_them(text, same):
    assert parse_duration(text) == parse_duration(same)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("30", "needs a unit"),
        ("1h30", "not a time"),
        ("1:30", "may be hours and minutes, or minutes and seconds as in Slurm; write 1h30m or 1m30s"),
        ("2024-03", "not a time"),
        ("1-2-3", "not a time"),
        ("1:00:00:00", "not a time"),
        ("0-00:00:00", "between"),
        ("5ms", "not a time"),
        ("0s", "between"),
        ("9999d", "between"),
    ],
)
def test_a_bad_time_is_refused_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_duration(text)


def test_sizes_are_shown_in_the_largest_unit_that_fits():
    sizes = (0, 1023, 64 * MIB, 1536 * MIB, GIB - 1)
    assert list(map(format_size, sizes)) == ["0B", "1023B", "64MiB", "1.5GiB", "1024MiB"]


def test_times_are_shown_in_two_units_at_most():
    assert list(map(format_duration, (0.2, 59.6, 90, 93784))) == ["0s", "1m", "1m30s", "1d2h"]


def test_a_time_just_past_is_shown_as_zero():
    assert format_duration(-2) == "0s"
