"""YAML files in place of flags."""

import os

import pytest

from gpuledger.errors import CommandError
from tests.engines.cards import picked, read, warned

LINE = "vllm serve --config c.yaml"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "c.yaml"


@pytest.mark.parametrize(
    "content",
    [
        b"model: M\ngpu_memory_utilization: 0.25\n",
        b"model: M\r\ngpu-memory-utilization: 0.25\r\n",
        b"\xef\xbb\xbfgpu_memory_utilization: 0.25\nmodel: M",
        b"---\n# caf\xc3\xa9\nmodel: M\ngpu_memory_utilization: '0.25'  # was 0.5\nheadless: false",
        b'{"model": "M", "gpu_memory_utilization": "0.25", "api-key": ["a", "b"]}',
    ],
)
def test_a_file_gives_the_same_claim_however_it_was_saved(config, content):
    config.write_bytes(content)
    command = read(LINE)
    assert (command.engine.demand().fraction, command.engine.name()) == (0.25, "M")
    assert command.config_key == read("vllm serve --model M --gpu-mem 0.25").config_key


def test_a_flag_beats_the_file_wherever_it_stands(config):
    config.write_text("gpu_memory_utilization: 0.25\ntensor-parallel-size: 2\napi-key: [a]")
    line = "vllm serve M --gpu-mem 0.5 --config c.yaml"
    assert (read(line).engine.demand().fraction, read(line).engine.name()) == (0.5, "M")
    assert picked(line) == [0, 1]


def test_the_files_contents_are_in_the_config_key(config):
    config.write_text("max-num-seqs: 8")
    before = read(LINE).config_key
    config.write_text("max-num-seqs: 256")
    assert read(LINE).config_key != before


@pytest.mark.parametrize("line", [f"sh -c 'cd sub && {LINE}'", f"env -C sub {LINE}"])
def test_the_file_is_looked_for_where_the_engine_will_run(config, line):
    os.mkdir("sub")
    (config.parent / "sub/c.yaml").write_text("gpu_memory_utilization: 0.25")
    assert read(line).engine.demand().fraction == 0.25


def test_the_form_that_vllm_silently_ignores_gets_a_warning(config):
    config.write_text("gpu_memory_utilization: 0.25")
    assert read("vllm serve M --config=c.yaml").engine.demand().fraction is None
    assert "`--config FILE`" in warned("vllm serve M --config=c.yaml")
    assert not warned(LINE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"model: M\napi-key: hush: x", "not valid YAML at line 2"),
        (b"api-key: *hush", "not valid YAML at line 1"),
        (b"api-key: !!int hush", "not valid YAML"),
        (b"api-key: !!bool hush", "not valid YAML"),
        (b"revision: 2025-13-45", "not valid YAML"),
        (b"a:\n" + b"- " * 2000, "not valid YAML"),  # too deep for Python's stack
        (b"```yaml\napi-key: hush\n```", "line 1, column 1: .* fence"),
        (b"--api-key hush", "not a mapping"),
        (b"# nothing yet", "is empty"),
        ("model: M".encode("utf-16"), "save it as UTF-8"),
        (b"gpu_memory_utilization: 0,25", "0,25 is not valid"),
        (b"#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_that_quotes_no_key(config, content, message):
    if content is not None:
        config.write_bytes(content)
    with pytest.raises(CommandError, match=message) as refusal:
        read(LINE)
    assert "hush" not in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_pipe_is_not_drained_or_waited_for(config):
    os.mkfifo(config)
    with pytest.raises(CommandError, match="not a regular file"):
        read(LINE)
