from pathlib import Path

import psutil
import pytest

import pipeline
from pipeline.model.environment import build_library_defaults, configure_libraries
from pipeline.workers import fork_server
from tests.helpers import SMALL_RUN, are_terminated, isolate_imports, wait_until, write_jsonl

OBJECTIVE = """
from pipeline.objectives import NextToken

class Scaled(NextToken):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return loss._replace(sum=FACTOR * loss.sum)
"""
MEMORY_PROBE = """
from dataclasses import replace
from pipeline.objectives import NextToken

class Probe(NextToken):
    def summarize_results(self, context):
        memory = context.job.command_memory
        return {"command_bytes": [replace(memory, fork_server_id=None).measure_bytes(), memory.measure_bytes()]}
"""


def list_servers():
    return [child for child in psutil.Process().children() if "fork_server" in str(child.cmdline())]


def test_reused_server_imports_the_current_user_code(project):
    losses, servers = [], []
    for factor in ("1", "2.0"):
        Path("scaled.py").write_text(OBJECTIVE.replace("FACTOR", factor))
        with isolate_imports(project.directory):
            losses.append(pipeline.run([*SMALL_RUN, "trainer.steps=1", "trainer.objective=scaled.Scaled"])["loss"])
        servers.append(list_servers())
    assert losses[1] == pytest.approx(2 * losses[0])
    assert servers[0] == servers[1] and len(servers[0]) == 1 and not servers[0][0].children()


def test_idle_server_counts_towards_command_memory(project):
    Path("probe.py").write_text(MEMORY_PROBE)
    with isolate_imports(project.directory):
        summary = pipeline.run([*SMALL_RUN, "trainer.steps=1", "trainer.objective=probe.Probe"])
    without_server, with_server = summary["command_bytes"]
    assert 10e6 < with_server - without_server < summary["memory"]["items"]["command"]


def test_killed_idle_server_is_replaced(project):
    expected = pipeline.run([*SMALL_RUN, "trainer.steps=1", "run_dir=first"])["loss"]
    (server,) = list_servers()
    server.kill()
    wait_until(lambda: are_terminated([server]))
    assert pipeline.run([*SMALL_RUN, "trainer.steps=1", "run_dir=second"])["loss"] == expected


@pytest.mark.parametrize("task", ["evaluate", "predict", "embed", "generate"])
@pytest.mark.parametrize(("overrides", "server_count"), [([], 1), (["trainer.memory=4GB"], 0)])
def test_server_starts_before_the_model_is_found(project, monkeypatch, task, overrides, server_count):
    monkeypatch.setattr(fork_server, "_idle_servers", servers := [])
    write_jsonl("prompts.jsonl", [{"prompt": "the river"}])
    inputs = {"generate": ["task.prompts=prompts.jsonl"], "evaluate": []}.get(task, ["data.path=corpus.jsonl"])
    with pytest.raises(pipeline.PipelineError, match="missing_run contains no trained model"):
        pipeline.run([f"task={task}", "run_dir=missing_run", *inputs, *overrides])
    for server in servers:
        server.close()
    assert len(servers) == server_count


def test_server_is_replaced_only_if_its_variables_differ(monkeypatch):
    monkeypatch.setattr(fork_server, "_idle_servers", [])
    for name in build_library_defaults():
        monkeypatch.delenv(name, raising=False)
    first_server = fork_server.ForkServer()
    first_server.release()
    configure_libraries()  # as task=export does
    assert fork_server.ForkServer.acquire() is first_server
    first_server.release()
    monkeypatch.setenv("OMP_NUM_THREADS", "37")
    second_server = fork_server.ForkServer.acquire()
    second_server.close()
    assert second_server is not first_server and first_server.poll() is not None
