"""What a GPU host asks of a worker, as far as that shows without a GPU."""

import json
import subprocess
import sys

import pytest

from graphlathe import Options, Unsupported
from graphlathe.catalog import runtimes
from graphlathe.support import hardware
from graphlathe_workers import devices, sandbox

NAMES_A_THREAD = """
import json, os, sys
from graphlathe_workers import sandbox

def opens(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC * path.endswith("comm")))
    except OSError:
        return False
    return True

sandbox.confine([], [], [], gpu=sys.argv[1] == "True")
if os.fork() == 0 and os.fork() == 0:
    paths = [f"/proc/self/task/{os.getpid()}/comm", "/proc/sys/kernel/hostname"]
    print(json.dumps(list(map(opens, paths))))
"""


@pytest.mark.skipif("files" not in sandbox.available(), reason="this kernel has no Landlock")
@pytest.mark.parametrize("gpu", [True, False])
def test_a_gpu_jobs_forks_can_name_their_threads_but_not_set_the_kernel(gpu):
    printed = subprocess.check_output([sys.executable, "-c", NAMES_A_THREAD, str(gpu)])
    assert json.loads(printed) == [gpu, False]


@pytest.fixture
def driver_says(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path])
    return lambda script: monkeypatch.setattr(devices, "_LIST_GPUS", script)


def test_an_old_driver_stops_only_a_worker_that_was_asked_for_the_gpu(driver_says):
    driver_says("raise RuntimeError('The NVIDIA driver on your system is too old')")
    assert list(devices.Machine.find().devices) == ["cpu"]
    with pytest.raises(Unsupported, match="too old"):
        devices.Machine.find(["cuda"])


def test_a_slice_of_a_gpu_has_its_own_prefix(driver_says):
    driver_says("""print('[["NVIDIA A100", "a"], ["NVIDIA A100 MIG 1g.5gb", "b"]]')""")
    assert [devices.Machine.find(gpu_index=index).gpu for index in (0, 1)] == ["GPU-a", "MIG-b"]


def test_onnx_is_offered_for_cuda_only_with_the_gpu_build(monkeypatch, tmp_path):
    def takes_onnx():
        both = ["cpu", "cuda"]
        return [
            device
            for device, name in runtimes.queues(both, runtimes.offered(both))
            if name == "onnx"
        ]

    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(runtimes, "find_spec", bool)
    assert takes_onnx() == ["cpu"]
    (tmp_path / "gpu" / "onnxruntime_gpu-1.0.dist-info").mkdir(parents=True)
    sys.path.append(str(tmp_path / "gpu"))
    assert takes_onnx() == ["cpu", "cuda"]


@pytest.mark.parametrize("accelerator", ["cuda", {"name": "mine", "runtime": "cuda"}])
@pytest.mark.parametrize("dry_run", [False, True])
def test_partitions_for_cuda_need_a_gpu_unless_it_is_a_dry_run(accelerator, dry_run):
    options = Options.parse({"accelerator": accelerator, "dry_run": dry_run})
    assert options.runs_partitions_on_a_gpu is not dry_run


def test_memory_is_the_containers(monkeypatch, tmp_path):
    (tmp_path / "limit").write_text("1073741824\n")
    monkeypatch.setattr(hardware, "_MEMORY_LIMITS", [tmp_path / "none", tmp_path / "limit"])
    assert hardware.total_memory() == 2**30
