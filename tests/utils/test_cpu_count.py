import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import pipeline
from pipeline.utils.cpu_count import count_usable_cores, select_thread_count
from tests.helpers import SMALL_RUN
from tests.tiny_models import save_model

CORE_COUNT = len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, CORE_COUNT),
        ({"cpu.max": "max 100000\n"}, CORE_COUNT),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "900000000 100000\n"}, CORE_COUNT),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, CORE_COUNT),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu.max": "max 100000\n", "pod/job/cpu.max": "100000 100000\n"}, 1),
        ({"pod/cpu.max": "100000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 1),
        ({"pod/other/cpu.max": "100000 100000\n"}, CORE_COUNT),
        ({"cpu/batch/cpu.cfs_quota_us": "100000\n", "cpu/batch/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/other/cpu.cfs_quota_us": "100000\n", "cpu/other/cpu.cfs_period_us": "100000\n"}, CORE_COUNT),
    ],
)
def test_core_count_respects_container_quota(tmp_path, files, expected):
    (tmp_path / "cgroup").write_text("3:cpuset:/other\n2:cpu,cpuacct:/batch\n0::/pod/job\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert count_usable_cores(tmp_path, tmp_path / "cgroup") == expected


def test_core_count_without_cgroups(tmp_path):
    assert count_usable_cores(tmp_path, tmp_path / "missing") == CORE_COUNT


@pytest.mark.parametrize(("variables", "expected"), [({}, "20"), ({"OPENBLAS_THREAD_TIMEOUT": "28"}, "28")])
def test_openblas_timeout_is_set_before_numpy_is_imported(monkeypatch, variables, expected):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    script = "import os, sys, pipeline; print(os.environ['OPENBLAS_THREAD_TIMEOUT'], 'numpy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables, text=True)
    assert output.split() == [expected, "False"]


@pytest.mark.parametrize(("variable", "expected"), [("", 3), ("0", 3), ("5", 5)])
def test_thread_count_variable_overrides_the_quota(monkeypatch, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("pipeline.utils.cpu_count.count_usable_cores", lambda: 3)
    assert select_thread_count(64) == expected


@pytest.mark.parametrize(
    ("overrides", "function_name"),
    [
        (["task=generate", "model.name=base", "task.prompt=the"], "pipeline.model.build.load_pretrained"),
        (["task=export", "model.name=base"], "pipeline.export.weights.copy_weights"),
        (["task=benchmark", *SMALL_RUN], "pipeline.tasks.benchmark.restore_resolved_settings"),
    ],
)
def test_tasks_without_a_worker_respect_the_quota(project, monkeypatch, request, overrides, function_name):
    def raise_thread_count(*_, **__):
        raise RuntimeError(f"thread_count={torch.get_num_threads()}")

    save_model("base")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("pipeline.utils.cpu_count.count_usable_cores", lambda: 2)
    monkeypatch.setattr(function_name, raise_thread_count)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    with pytest.raises(RuntimeError, match="thread_count=2"):
        pipeline.run(overrides)
    assert torch.get_num_threads() == 3
