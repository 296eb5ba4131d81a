import signal
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers import SMALL_RUN, wait_until
from tests.report.wandb_helpers import read_wandb_history


def test_killed_sweep_resumes_with_one_wandb_run_per_job(project):
    base_args = [*SMALL_RUN, "trainer.steps=80", "trainer.save_every=7"]
    sweep = ["-m", *base_args, "wandb.mode=offline", "packer=stream,bos_aligned"]
    process = project.start_cli(*sweep)
    wait_until(lambda: sum(len(project.load_metrics(run)) for run in Path("outputs/default").glob("*")) >= 90)
    process.send_signal(signal.SIGSTOP)
    for child in reversed(psutil.Process(process.pid).children(recursive=True)):  # before wandb can flush
        with suppress(psutil.NoSuchProcess):
            child.kill()
    project.kill_parent(process)
    output = project.run_subprocess(*sweep)
    assert "already finished" in output and "Resuming from step" in output and "wandb sync" in output

    runs = sorted(Path("outputs/default").iterdir(), key=lambda run: project.load_summary(run)["val_bpb"])
    ranking = output.partition("best first")[2]
    assert len(runs) == 2 and 0 < ranking.index(runs[0].name) < ranking.index(runs[1].name)
    run_id = (
        project.run_subprocess(*base_args, "packer=bos_aligned", "run_dir=alone")
        and project.load_summary("alone")["id"]
    )
    assert project.load_metrics_and_weights(f"outputs/default/{run_id}") == project.load_metrics_and_weights("alone")

    wandb_ids = []
    for run in runs:
        (wandb_id,), losses = read_wandb_history(run)
        assert dict(losses) == {line["step"]: line["loss"] for line in project.load_metrics(run)}
        wandb_ids.append(wandb_id)
    assert wandb_ids[0][0] != wandb_ids[1][0] and wandb_ids[0][1] == wandb_ids[1][1] != ""


def test_sweep_continues_after_failed_job(project):
    output = project.run_subprocess(
        "-m", *SMALL_RUN, "task=prepare", "seq_len=0,100000,16", "run_dir=runs", succeeds=False
    )
    assert "2 of 3 jobs failed" in output
    assert [
        project.load_summary(path.parent)["packing"]["seq_len"] for path in Path("runs").glob("*/summary.json")
    ] == [16]


def test_optuna_receives_objective_value(project):
    sweeper = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
    ]
    project.run_subprocess("-m", *sweeper, *SMALL_RUN, "trainer.steps=2", "optim.lr=interval(0.001,0.01)")
    (results,) = Path("outputs/sweeps").glob("*/optimization_results.yaml")
    scores = [project.load_summary(run)["val_bpb"] for run in Path("outputs/default").iterdir()]
    assert len(scores) == 2 and f"best_value: {min(scores)}" in results.read_text()


def test_submitit_launches_jobs(project):
    output = project.run_subprocess("-m", "hydra/launcher=submitit_local", *SMALL_RUN, "trainer.steps=2", "seed=0,1")
    assert output.partition("best first")[2].count("finished") == 2


def test_time_limit_under_submitit_prints_ranking(project):
    time_limit_args = ["trainer.steps=100000", "trainer.time_limit=1s", "seed=0"]
    output = project.run_subprocess("-m", "hydra/launcher=submitit_local", *SMALL_RUN, *time_limit_args, succeeds=False)
    assert "stopped" in output.partition("best first")[2] and "Repeat the same command" in output


def test_online_wandb_without_api_key_falls_back_to_offline(project):
    no_key_environment = {
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_API_KEY": "",
        "WANDB_SERVICE": "that of a parent process",
        "NETRC": str(project.directory / "netrc"),
    }
    output = project.run_subprocess(
        *SMALL_RUN, "trainer.steps=2", "wandb.mode=online", "run_dir=run", environment=no_key_environment
    )
    assert "has no key, so it logs offline" in output and list(dict(read_wandb_history("run")[1])) == [1, 2]


def test_preempted_submitit_job_requeues_and_is_bit_exact(project):
    base_args = [*SMALL_RUN, "trainer.steps=150", "trainer.save_every=0"]
    sweep = project.start_cli("-m", "hydra/launcher=submitit_local", *base_args, "seed=0", "run_dir=runs")
    wait_until(lambda: any(len(project.load_metrics(run)) >= 10 for run in Path("runs").glob("*")))
    children = psutil.Process(sweep.pid).children(recursive=True)
    server, worker = (child for child in children if "fork_server" in str(child.cmdline()))
    for process in (server.parent(), server, worker):  # Slurm signals every process of the job
        process.send_signal(signal.SIGUSR2)
    project.wait_for_exit(sweep)
    assert any("Resuming from step" in log.read_text() for log in Path("outputs/sweeps").rglob("*.out"))
    project.run_cli(*base_args, "run_dir=baseline")
    assert project.load_metrics_and_weights(next(Path("runs").iterdir())) == project.load_metrics_and_weights(
        "baseline"
    )
