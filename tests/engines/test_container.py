"""What is read from `docker run`, and what is added to it."""

import shlex

import pytest

from gpuledger.engines import Image, read_command
from gpuledger.engines.running import recognise
from gpuledger.errors import CommandError
from gpuledger.gpus.selection import visible_devices
from gpuledger.units import GIB
from tests.engines.cards import CARDS, EMPTY

VLLM = Image(["vllm", "serve"], variables=["NVIDIA_VISIBLE_DEVICES=all"])
PLAIN = Image(command=["bash"])


def read(line, image=VLLM, **environ):
    return read_command(shlex.split(line), environ, image=image)


@pytest.mark.parametrize(
    ("line", "image"),
    [
        ("docker run --rm -it -p8000:8000 --ipc host img M --gpu-memory-utilization 0.3", VLLM),
        ("sudo podman --log-level debug container run -e A -- img M --gpu-mem 0.3", VLLM),
        ("docker run --newer-switch --init img vllm serve M --gpu-mem 0.3", PLAIN),
        ("docker run --entrypoint=sh img -c 'vllm serve M --gpu-mem 0.3'", VLLM),
        ("docker run --entrypoint '' img vllm serve M --gpu-mem 0.3", VLLM),
        ("docker run img", VLLM._replace(command=["M", "--gpu-mem", "0.3"])),
        ("sh -c 'exec docker run --detach=false img M --gpu-mem 0.3 2>&1'", VLLM),
    ],
)
def test_the_engine_is_read_from_the_command_and_the_image_and_can_be_resized(line, image):
    command = read(line, image)
    assert (command.engine.name(), command.engine.demand().fraction) == ("M", 0.3)
    argv, _ = command.adding("--cidfile=f").launch(command.engine.setting(20 * GIB, EMPTY))
    again = read_command(argv, {}, image=image)
    assert (again.engine.demand().fraction, again.run.last("--cidfile")) == (0.25, "f")


def test_a_variable_for_the_size_goes_into_the_container():
    command = read("docker run img -m f.gguf", Image(["/app/llama-server"]))
    argv, variables = command.launch(command.engine.setting(79 * GIB, EMPTY))
    assert (argv[2:], variables) == (["--env=LLAMA_ARG_FIT_TARGET=1024", "img", "-m", "f.gguf"], {})


def test_a_script_in_the_images_own_entry_point_takes_no_flag():
    command = read("docker run img", Image(["sh", "-c", "vllm serve M"]))
    assert not command.accepts(command.engine.setting(20 * GIB, EMPTY))


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ("", [0, 1, 2, 3]),
        ("--gpus all", [0, 1, 2, 3]),
        ("--gpus 2", [0, 1]),
        ("--gpus device=2", [2]),
        ("""--gpus '"device=3,1",capabilities=compute'""", [1, 3]),
        ("--gpus device=GPU-22ab", [2]),
        ("--device nvidia.com/gpu=1 --device /dev/fuse", [1]),
        ("--device /dev/nvidia3 --device /dev/nvidiactl", [3]),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1,2", [1, 2]),
        ("""--gpus '"device=2,3"' -e CUDA_VISIBLE_DEVICES""", [3]),
    ],
)
def test_the_containers_gpus_are_numbered_from_its_first(options, indices):
    command = read(f"docker run {options} img M", CUDA_VISIBLE_DEVICES="1")
    assert [d.index for d in visible_devices(command.shown(CARDS), command.environ)] == indices


def test_a_container_with_no_gpu_needs_no_lease_and_one_with_a_wrong_gpu_is_refused():
    assert read("docker run img", PLAIN).hides_gpus
    assert not read("docker run --gpus all img", PLAIN).hides_gpus
    with pytest.raises(CommandError, match="check the --gpus"):
        read("docker run --gpus device=7 img M").shown(CARDS)


@pytest.mark.parametrize("text", ["MODEL_ID=M\n", "\ufeff# ours\r\n\r\n  MODEL_ID=M\r\nPORT\r\n"])
def test_an_env_file_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "env").write_text(text, newline="")
    command = read(f"docker run --env-file {tmp_path}/env img", Image(["/tgi-entrypoint.sh"]))
    assert command.engine.name() == "M"


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("docker run -dit img", "Leave -d out"),
        ("podman run --detach img", "gpuledger run -- podman run --rm"),
        ("docker run --restart always img", "Leave --restart out"),
        ("docker run --sig-proxy=false img", "Leave --sig-proxy out"),
        ("docker run --rm", "names no image"),
        ("srun --gres gpu:1 vllm serve M", r"srun \[OPTIONS\] gpuledger run -- COMMAND"),
    ],
)
def test_what_would_escape_the_wrapper_is_refused_with_the_form_that_works(line, fix):
    with pytest.raises(CommandError, match=fix):
        read(line)


def test_the_runtimes_own_process_is_not_an_engine():
    assert recognise(shlex.split("podman run img vllm serve M"), {}) is None
