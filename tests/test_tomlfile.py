import msgspec
import pytest

from lidc_agent.errors import LidcError
from lidc_agent.tomlfile import MAX_BYTES, TomlFile


class Rule(msgspec.Struct, forbid_unknown_fields=True):
    expr: str


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    sizes: list[int] = []
    rules: list[Rule] = []


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "f.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return TomlFile(tmp_path / "f.toml")

    return load


def test_a_file_saved_on_windows_is_read(load):
    assert load('name = "é"\r\nsizes = [1]\r\n'.encode("utf-8-sig")).convert(Settings) == Settings("é", [1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sizes = []", "f.toml: the key 'name' is missing"),
        ("# note\n\nname = 1", "f.toml:3: name: expected str, got int"),
        ('name = "a"\nsizs = []', "f.toml:2: sizs: unknown key. Did you mean 'sizes'?"),
        (
            'name = "a"\n[[rules]]\nexpr = "x"\nsizes = []',
            "f.toml:4: rules[0].sizes: unknown key here; it belongs at the top of the file",
        ),
        ('name = "a"\nexpr = "x"', "f.toml:2: expr: unknown key here; it belongs under [rules]"),
        ('name = "a"\nsizes = [\n1,\n"x",\n]\n', "f.toml:2: sizes[1]: expected int"),
        ('name = """\nsizes = 1\n"""\nsizes = 1', "f.toml:4: sizes: expected array"),
        ('name = "a"\n[[rules]]\nexpr = "x"\n[[rules]]\nexpr = 1', "f.toml:5: rules[1].expr: expected str"),
        ('name = "a"\n[[rules]]\n', "f.toml:2: rules[0]: the key 'expr' is missing"),
        ("\nname = \u201ca\u201d", "f.toml:2: not valid TOML (Invalid value; use straight quotes)"),
        ('name = "a"\nsizes = [1,\n', "f.toml:2: not valid TOML"),
        ('name =\xa0"a"', "retype the non-breaking space"),
        ('name = "a"'.encode("utf-16"), "f.toml: not UTF-8"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("a = " + "9" * 5000, "f.toml: not valid TOML", id="long number"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_a_mistake_is_placed_and_explained(load, content, message):
    with pytest.raises(LidcError) as caught:
        load(content).convert(Settings)
    assert message in str(caught.value)


def test_a_missing_file_is_an_expected_error(tmp_path):
    with pytest.raises(LidcError, match="No such file"):
        TomlFile(tmp_path / "none.toml")


def test_an_error_inside_a_block_is_placed_at_its_key(load):
    file = load("a = 1\n[t]\nb = 2\n")
    with pytest.raises(LidcError, match=r"f\.toml:3: t\.b: odd"), file.at("t", "b"):
        raise LidcError("odd")


def test_an_error_at_an_absent_key_is_placed_at_its_table(load):
    assert "f.toml:2: t.c: odd" in str(load("a = 1\n[t]\nb = 2\n").error("odd", "t", "c"))
