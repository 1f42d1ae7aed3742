from dataclasses import dataclass

import pytest

from surefoot import InputError
from surefoot._engine.config_file import MAX_BYTES, read_config
from surefoot._engine.overrides import override

CLEAN = "# réglages\nlr: 1e-3\nbatch_size: 16\ncrop: [512, 1024]\nname: café\nweights: null\n"
EXPECTED = {"lr": "1e-3", "batch_size": "16", "crop": ["512", "1024"], "name": "café", "weights": None}


@dataclass(frozen=True)
class Settings:
    lr: float = 0.1
    steps: int = 1
    name: str = ""
    class_weights: tuple[float, ...] = ()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "mes réglages.yaml"

    def write_and_read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(path)

    return write_and_read


FORMS = {
    **{name: CLEAN.encode(name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(" ", "\t").replace("\n", "\t\n\t\n"),
    "indented by tabs": CLEAN.replace("\n", "\n\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "no last newline": CLEAN.rstrip(),
    "document markers": f"---\n{CLEAN}---\n",
    "code fence": f"```yaml\n{CLEAN}```\n",
    "block list": CLEAN.replace(" [512, 1024]", "\n  - 512\n  - 1024"),
    "tight list": CLEAN.replace("512, ", "512,"),
    "hyphen": CLEAN.replace("batch_size", "batch-size"),
    "empty value": CLEAN.replace(" null", ""),
    "cp1252": CLEAN.encode("cp1252"),
    "json": '{"lr": 1e-3, "batch_size": 16, "crop": [512, 1024], "name": "café", "weights": null}',
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_file(read, form, recwarn):
    assert read(FORMS[form]) == EXPECTED
    assert len(recwarn) == (form in ("cp1252", "utf-16-be"))


def test_a_comment_in_another_encoding_is_harmless(read):
    with pytest.warns(UserWarning, match="mes réglages.yaml: is not UTF-8"):
        assert read("# 学习率\nlr: 1".encode("gbk")) == {"lr": "1"}


def test_a_models_options_are_flattened_and_may_be_nested(read):
    content = """
        lr: 1
        model.head-width: 010
        model:
          anchors: [[1,2], [3, 4]]
          stages:
            - [1, no]
            - []
          extra: {a: null}
    """
    assert read(content) == {
        "lr": "1",
        "model.head_width": "010",
        "model.anchors": [["1", "2"], ["3", "4"]],
        "model.stages": [["1", "no"], []],
        "model.extra": {"a": None},
    }
    assert read("model:\n  # width: 8\n") == {}


@pytest.mark.parametrize("content", ["", "\ufeff", "\n\n", "# lr: 1\n", "---\n", "{}"])
def test_empty_file_changes_nothing(read, content):
    assert read(content) == {}


@pytest.mark.parametrize("text", ["no", "010", "1:30", "1.10", "2024-01-02", "0x1F", r"C:\new\table"])
def test_text_is_not_reinterpreted(read, text):
    assert override(Settings(), read(f"name: {text}")).name == text


def test_quoted_text_is_kept_exactly(read):
    assert read("a: 'null'\nb: 'x\ty # z'") == {"a": "null", "b": "x\ty # z"}


def test_numbers_are_decimal(read):
    assert override(Settings(), read("lr: 1e-3\nsteps: 010")) == Settings(lr=0.001, steps=10)


@pytest.mark.parametrize("line", ["steps: 1:30", "lr: 0,01", "lr: .nan", "class_weights: 0,5", "name:"])
def test_doubtful_values_are_refused_by_override(read, line):
    with pytest.raises(InputError, match=f"^{line.partition(':')[0]} must be"):
        override(Settings(), read(line))


def test_alias_repeats_a_value(read):
    assert read("crop: &size [1, 2]\nwindow: *size") == {"crop": ["1", "2"], "window": ["1", "2"]}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("batch_size: 1\n\nbatch-size: 2", 3, "already set on line 1"),
        ("lr: 1\noptimizer:\n  name: sgd", 3, "'optimizer' holds nested"),
        pytest.param("a: " + "[" * 100_000, 1, "nested", id="deep"),
        pytest.param(ALIAS_BOMB, 2, "nested", id="alias bomb"),
        pytest.param(ALIAS_BOMB.replace("\n", ", ").join(["model: {", "}"]), 1, "too often", id="in model"),
        ("a: &a [*a]", 1, "nested"),
        ("model.a: &a [*a]", 1, "too often"),
        ("lr: 1\nname: *.png", 2, "not valid YAML"),
        ("name: *other", 1, "undefined alias"),
        ("model:\n\ta: 1\n  b: 2", 3, "not tabs"),
        ("lr: 1\nlr: 2", 2, "given twice, first on line 1"),
        ("model.a: 1\nmodel:\n  a: 2", 3, "'model.a' is already set on line 1"),
        ("model:\n  a: [[0,5, 2,0]]", 2, "inside a number"),
        ("- lr\n- steps", 1, "key: value"),
        ("lr=0.1", 1, "key: value"),
        ("lr: 1\nsteps:2\nname: x", 2, "space after the colon"),
        ("lr: 1\nname: 'open\nsteps: 2\n", 2, "not valid YAML"),
        ("[a]: 1", 1, "setting's name"),
        ("lr: 1\n---\nlr: 2", 3, "second YAML document"),
        ("lr: 1\nclass_weights: [0,5, 2,0]", 2, "inside a number"),
        ("crop: !!python/tuple [1, 2]", 1, "tag"),
        (r'weights: "C:\new\table"', 1, "single quotes"),
        (r'weights: "C:\Users\me"', 1, "single quotes"),
        (r'name: "\UFFFFFFFF"', 1, "out of range"),
        (b"lr: 1\nname: \x00", 2, "0x00"),
    ],
)
def test_refusal_names_file_line_and_cause(read, content, line, words):
    with pytest.raises(InputError, match=words) as caught:
        read(content)
    assert f"mes réglages.yaml: line {line}: " in str(caught.value)
    assert caught.value.position == (line,)


def test_huge_file_is_refused(read):
    with pytest.raises(InputError, match="limit of 256 KiB"):
        read(b"#" * (MAX_BYTES + 1))


def test_missing_file_and_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(InputError, match="cannot be read") as caught:
            read_config(path)
        assert caught.value.source == str(path)
