import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_lightning import ConfigError
from rl_lightning.cli.yaml_io import MAX_BYTES, read_config, read_yaml
from rl_lightning.yaml_text import write_yaml


def read(content):
    Path("run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(Path("run.yaml"), "run.yaml").plain()


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("1e6", 1_000_000),
        ("2.5E+5", 250_000),
        ("100_000", 100_000),
        ("1000000.0", 1e6),
        ("3e-4", 0.0003),
        ("-.5", -0.5),
        ("-.inf", -math.inf),
        ("010", 10),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("'1e3'", "1e3"),
        ("!!str 12", "12"),
        ("False", False),
        ("no", False),
        ("None", None),
        ("5\xa0", 5),
        ("", None),
    ],
)
def test_scalars(text, meaning):
    value = read(f"key: {text}\n")["key"]
    assert (value, type(value)) == (meaning, type(meaning))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(encoding, newline):
    text = "name: größe\ndata:\n  total_steps: 1e5\n".replace("\n", newline)
    assert read(text.encode(encoding)) == {"name": "größe", "data": {"total_steps": 100_000}}


def test_keys_stay_text_and_merge_keys_yield_to_written_ones():
    config = read("a: &base {on: 1, y: 2}\nb:\n  y: 3\n  <<: *base\n")
    assert config["b"] == {"on": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: PPO\ndata: {}\nmodel: A2C\n", "run.yaml, line 3: 'model' is already set on line 1"),
        ("data:\n\tenv: x\n", r"run.yaml is not valid YAML.*\\t.*line 2, column 1"),
        ("a: 1\nb: [1, 2\nc: 3\n", "flow sequence in line 2.*line 3"),
        ("a:\xa01\nb: 2\n", "not valid YAML.*line 2"),
        ("a: 1\n---\nb: 2\n", "single document.*line 2"),
        ("a: !!python/object/apply:print [hello]\n", "line 1: a config is plain data"),
        ("a: 1\nb: \x07\n", "unacceptable character #x0007"),
        ("a: 1\nb: größe\n".encode("cp1252"), "not Unicode text.*Save it as UTF-8"),
        ("# nothing\n", "run.yaml is empty"),
        ("- model\n", "made of `key: value` lines"),
        ("? [a]\n: 1\n", "a key must be a name"),
        (b"PK\x03\x04", "not valid YAML"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than 256 KiB", id="size"),
        pytest.param("a: " + "[" * 100_000, "nested more than 32 levels", id="nesting"),
        pytest.param("a: &a [*a]\n", "nested more than 32 levels", id="cycle"),
        pytest.param(BOMB, "more than 20,000 keys and values", id="aliases"),
    ],
)
def test_refusals_name_the_place(content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


TEXT = st.text("01e._-:#'\" aNonul\n", max_size=6) | st.sampled_from(["None", "no", "1e3", "1_0", "~"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None)
@given(DATA)
def test_what_is_written_reads_back(data):
    assert read_yaml(write_yaml({"key": data}), "text").plain() == {"key": data}
