"""gpuledger.pyz, on a Python that has no packages."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest

import gpuledger
from gpuledger.daemon import bundle, portable
from gpuledger.daemon.bundle import NAME, publish
from gpuledger.units import GIB, MIB
from tests.harness import needs_namespaces
from tests.launch.driving import python, vllm


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for path in (*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")):
        if path and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return path
    pytest.skip(f"Python {version} is not installed")


def launcher(bench, interpreter=sys.executable):
    return interpreter, "-S", "-I", bench.run_folder / NAME


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launcher")
    publish(folder)
    return folder / NAME


@pytest.fixture
def published(bench, built_once):
    bench.run_folder.mkdir()
    shutil.copy(built_once, bench.run_folder)
    return bench


def read_only(folder):
    script = 'mount --bind -o ro "$0" "$0" && ! touch "$0/x" 2>/dev/null && exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, folder


@needs_namespaces
@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_it_wraps_an_engine_from_a_read_only_mount_with_and_without_the_daemon(bench, version):
    run = (*read_only(bench.run_folder), *launcher(bench, find_python(version)), "run")
    daemon = bench.serve()
    config = bench.folder / "engine.yaml"
    config.write_bytes(b'\xef\xbb\xbf# a quarter\r\ngpu_memory_utilization: "0.25"\r\n')
    command = vllm("m", "--config", config, "--sim-gate", bench.gate("m"))
    job = bench.job(*run, "--memory", "8GiB", "--", *command)
    job.sees("Snapshot taken")
    dry = bench.job(*run, "--dry-run", "--json", "--", *command)
    assert dry.wait() == 0
    assert json.loads(dry.out)["claimed_bytes"] == {bench.gpus[0]: 8 * GIB}
    daemon.destroy()
    waiter = bench.job(*run, "--connect-timeout", "0", "--memory", "8GiB", "--", *vllm("n"))
    waiter.sees("waiting for another start")
    bench.open("m")
    waiter.sees("ready after .* KV cache 6.50 GiB")


def test_it_is_world_readable_leaves_no_draft_and_holds_no_daemon(bench):
    bench.run_folder.mkdir()
    umask = os.umask(0o077)
    try:
        publish(bench.run_folder)
    finally:
        os.umask(umask)
    (path,) = bench.run_folder.iterdir()
    assert path.stat().st_mode & 0o777 == 0o755
    with zipfile.ZipFile(path) as archive:
        packages = {name.split("/")[1] for name in archive.namelist() if name.count("/") > 1}
    assert {"client", "launch"} <= packages
    assert not {"daemon", "sim"} & packages


def test_a_running_wrapper_survives_the_file_being_replaced(published):
    code = """
    while not os.path.exists(sys.argv[1]):
        print("up"); time.sleep(0.05)
    sys.exit("ValueError: No available memory for the cache blocks.")
    """
    command = python(code, published.gate("end"))
    job = published.job(*launcher(published), "run", "--connect-timeout", "0", "--", *command)
    job.sees("^up")
    (published.folder / "newer").write_bytes(b"another archive altogether")
    (published.folder / "newer").replace(published.run_folder / NAME)
    published.open("end")
    assert job.wait() == 1
    assert "no_kv_memory" in job.err  # the code that explains is imported only now


def test_it_leaks_nothing_into_the_command(published):
    code = """
    names = {name for name in os.environ if not name.startswith("GPULEDGER_")}
    print(sys.path, os.listdir("/proc/self/fd"), sorted(names - {"PYTHONUNBUFFERED"}))
    """
    command = python(code)
    bare = published.job(*command)
    wrapped = published.job(*launcher(published), "run", "--connect-timeout", "0", "--", *command)
    assert bare.wait() == wrapped.wait() == 0
    assert wrapped.out == bare.out


@pytest.mark.parametrize("command", ["run", "turn", "release", "status", "explain"])
def test_its_commands_need_no_package(published, command):
    job = published.job(*launcher(published), command, "--help")
    assert (job.wait(), job.err) == (0, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_it_explains_a_log_with_no_package(published, encoding):
    log = published.folder / "engine.log"
    log.write_text("d\xe9but\nValueError: No available memory for the cache blocks.", encoding)
    job = published.job(*launcher(published), "explain", log)
    assert (job.wait(), job.err) == (0, "")
    assert "no_kv_memory" in job.out


@pytest.mark.parametrize("command", ["serve", "doctor", "demo", "top"])
def test_other_commands_say_that_they_need_the_package(published, command):
    job = published.job(*launcher(published), command)
    assert job.wait() == 2
    assert f"`{command}` needs the installed package" in job.err


def test_it_is_not_compressed_and_its_bytecode_is_used(published):
    with zipfile.ZipFile(published.run_folder / NAME) as archive:
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
    code = "import gpuledger.text; print(gpuledger.text.plain.__code__.co_filename)"
    env = {"PYTHONPATH": str(published.run_folder / NAME), "TZ": "NZST-12"}
    job = published.job(sys.executable, "-S", "-c", f"import sys; del sys.path[0]; {code}", env=env)
    assert (job.wait(), job.out) == (0, f"{NAME}/gpuledger/text.py\n")


def test_it_is_published_without_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    bundle.write(tmp_path)
    assert os.listdir(tmp_path) == [NAME]
    assert zipfile.is_zipfile(tmp_path / NAME)


def test_a_build_takes_none_of_the_callers_memory_and_reports_its_failure(tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(OSError, match=r"^No such file or directory$"):
            publish(tmp_path / "missing")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < MIB


NEW_IMPORTS = """
import gpuledger.novel.first
from gpuledger.novel import first

def register():
    from gpuledger.novel.second import WORD
    print(WORD, first is gpuledger.novel.first, first.__name__)
"""


def test_a_new_package_and_new_imports_reach_the_launcher_and_the_plugin(bench):
    """The copy is changed as a contributor would change it, and neither bundler is told."""
    source = bench.folder / "source" / "gpuledger"
    shutil.copytree(Path(gpuledger.__file__).parent, source)
    (source / "novel").mkdir()
    for name, text in {"__init__": "", "first": "", "second": "WORD = 'novel'"}.items():
        (source / "novel" / f"{name}.py").write_text(text)
    with open(source / "correction" / "vllm.py", "a") as file:
        file.write(NEW_IMPORTS)

    def run(code, path):
        options = {"cwd": bench.folder, "env": {"PYTHONPATH": path}, "text": True}
        return subprocess.check_output([sys.executable, "-c", code], **options)

    run("from gpuledger.daemon.bundle import *; publish(Path())", source.parent)
    run("from gpuledger.correction.plugin import unpack; unpack('plugin')", bench.folder / NAME)
    output = run("from _gpuledger_exact.inprocess.vllm import *; register()", "plugin")
    assert output == "novel True _gpuledger_exact.gpuledger.novel.first\n"


def test_an_old_python_is_told_so(published):
    job = published.job(*launcher(published, find_python("3.8")), "run", "--", "true")
    assert job.wait() == 78
    assert "needs Python 3.10" in job.err


def test_the_portable_entry_point_keeps_the_runtimes_that_wrappers_may_be_using(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    assert portable.is_published(folder, tmp_path / "none")
    for version in range(5):
        packed = tmp_path / str(version)
        loader = packed / f"runtime-{version}" / "ld.so"
        loader.parent.mkdir(parents=True)
        loader.write_text(f'#!/bin/sh\nshift 7; echo {version} "$@"\n')
        loader.chmod(0o755)
        assert not portable.is_published(folder, packed)
        portable.publish(folder, packed)
        os.utime(folder / loader.parent.name, (version, version))
        assert portable.is_published(folder, packed)
    assert sorted(os.listdir(folder)) == ["gpuledger", "runtime-2", "runtime-3", "runtime-4"]
    assert subprocess.check_output([folder / "gpuledger", "run", "a b"]) == b"4 run a b\n"
