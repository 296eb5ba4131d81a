"""task=evaluate: score models on validation data and tasks, and test their differences for significance."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.data.dataset import Dataset
from pipeline.data.token_store import TokenStore
from pipeline.errors import PipelineError
from pipeline.evaluation.requests import Task, TaskResult
from pipeline.evaluation.statistics import VALIDATION_TASK, ModelResults, compare_models
from pipeline.evaluation.tasks import find_tasks, summarize_results
from pipeline.jobs import EvaluationJob, ParentProcessMemory, RewardEvaluationJob
from pipeline.report.console import print_evaluation
from pipeline.resolve.evaluation_data import EvaluationData, get_run_validation_data, resolve_evaluation_data
from pipeline.resolve.pretrained import fetch_tokenizer
from pipeline.resolve.prompt_format import is_chat_model
from pipeline.runs.managed_files import ManagedDirectory
from pipeline.runs.run_directory import parse_run_reference
from pipeline.settings.overrides import get_override_keys
from pipeline.settings.schema import Settings
from pipeline.settings.value_types import Auto, StrOrList
from pipeline.tasks.model_lookup import (
    ModelReference,
    build_model_config,
    find_base_model,
    find_model_by_name,
    find_task_model,
)
from pipeline.utils.filesystem import compute_digest, read_json, write_json
from pipeline.utils.logging import is_main_process, log_info, log_warning
from pipeline.workers.fork_server import preload_torch
from pipeline.workers.launcher import run_workers

_FORMAT = 1
_OWNER = "evaluation"
_OUTPUT_FILES = ("results.json", "items.jsonl")
_UNLIMITED_TOKENS = 1 << 62


def run(settings: Settings, against: StrOrList | None, held_out: bool | Auto) -> dict[str, Any]:
    memory = ParentProcessMemory.from_current_process()
    preload_torch(bool(settings.trainer.memory))
    primary = find_task_model(settings, accepts_data=True)
    tasks = find_tasks(
        settings.evaluate, settings.seed, primary.source.head_type != "causal_lm", settings.reward.timeout
    )
    baseline_names = [against] if isinstance(against, str) else against or []
    models = [primary, *(_find_baseline(settings, name, primary) for name in baseline_names)]
    if any(model.source.is_encoder != primary.source.is_encoder for model in models):
        raise PipelineError(f"task.against={against}: cannot compare a masked language model with a causal one.")
    data = _load_validation_data(settings, primary, required=held_out is True or not tasks) if held_out else None
    if data and data.inputs.objective.rollouts and not data.inputs.reward_functions:
        if held_out is True or not tasks:
            raise PipelineError(
                f"The validation data of {primary.name} is prompts without answers or reward.functions, as in "
                "on-policy distillation. Set evaluate.tasks, or data.path to chats or text."
            )
        data = None
    if not (tasks or data):
        raise PipelineError("There is nothing to score. Set evaluate.tasks, or remove task.held_out=false.")

    directory = _get_output_directory(settings)
    ManagedDirectory(directory, _OWNER).check_replaceable(_OUTPUT_FILES)
    jobs = [_build_job(settings, model, primary, tasks, data, memory) for model in models]
    has_prompts = isinstance(jobs[0], RewardEvaluationJob)
    evaluations = list(map(_score_model, models, _align_samples(jobs) if models[1:] and not has_prompts else jobs))
    if not any(evaluation.results for evaluation in evaluations):
        raise PipelineError(f"{primary.name} has no validation data. Set evaluate.tasks, or data.path to unseen data.")
    comparisons = [entry for baseline in evaluations[1:] for entry in compare_models(evaluations[0], baseline)]
    print_evaluation(evaluations, comparisons)
    summaries = list(map(_summarize_scores, evaluations))
    results = summaries[0] | {"models": summaries, "comparisons": comparisons, "rank_by": settings.evaluate.rank_by}
    if is_main_process() and not settings.launch.machine_rank:
        _write_results(directory, evaluations, results)
    return results | {"folder": str(directory)}


def _find_baseline(settings: Settings, name: str, primary: ModelReference) -> ModelReference:
    if name != "base" or (Path(name).exists() and not primary.run):
        return find_model_by_name(settings, name)
    return find_base_model(settings, primary)


def _load_validation_data(settings: Settings, model: ModelReference, required: bool) -> EvaluationData | None:
    has_data_override = any(name.startswith("data") for name in get_override_keys(settings.overrides))
    if (has_data_override and not model.is_from_settings) or (required and not model.run):
        return resolve_evaluation_data(settings, model.source)
    try:
        return get_run_validation_data(settings, model.run) if model.run else None
    except PipelineError as error:
        message = f"Cannot rebuild the validation data of {model.run}: {str(error).splitlines()[0]}"
        if required:
            hint = "Use the run's original working directory, or set data.path or evaluate.tasks."
            raise PipelineError(f"{message}\n{hint}") from None
        log_warning(f"{message} Only the tasks are scored.")
        return None


def _build_job(
    settings: Settings,
    model: ModelReference,
    primary: ModelReference,
    tasks: list[Task],
    data: EvaluationData | None,
    memory: ParentProcessMemory,
) -> EvaluationJob:
    model_config, tokenizer = build_model_config(settings, model.source), fetch_tokenizer(settings, model.source)
    is_primary_run = model.run is not None and model.run == primary.run
    dataset = data.build_dataset(model.source, tokenizer, is_primary_run) if data else None
    dataset = dataset if data and dataset and _has_records(data, dataset) else None
    training_settings = (data.inputs.settings if data else settings).trainer
    trainer = replace(settings.trainer, objective=training_settings.objective, arguments=training_settings.arguments)
    job = EvaluationJob(
        model_config=model_config,
        trainer=replace(trainer, eval_tokens=_get_token_limit(settings, data)),
        launch=settings.launch,
        command_memory=memory.with_training_estimate(has_wandb=False),
        seed=settings.seed,
        tasks=tasks,
        is_chat_model=is_chat_model(model.name, tokenizer.directory),
        fingerprint=compute_digest(tokenizer.fingerprint, settings.evaluate.to_dict()),
        dataset=dataset,
        split=data.part if data else "",
    )
    if not (data and dataset and data.inputs.reward_functions):
        return job
    # The run's seed repeats the completions of its last validation.
    seed = settings.seed if "seed" in get_override_keys(settings.overrides) else data.inputs.settings.seed
    return RewardEvaluationJob(**vars(replace(job, seed=seed)), reward_functions=data.inputs.reward_functions)


def _has_records(data: EvaluationData, dataset: Dataset) -> bool:
    if data.inputs.reward_functions:  # a prompt has no target tokens
        return any(len(TokenStore(Path(store), data.part)) for store in dataset.stores.values())
    return bool(dataset.open_validation(data.part))


def _align_samples(jobs: list[EvaluationJob]) -> list[EvaluationJob]:
    """Subsample whole records with a common stride. Packed rows would contain different text for each tokenizer."""
    dataset, token_count = jobs[0].dataset, 1
    if dataset:
        token_count = sum(rows.store.token_count for rows in dataset.open_validation(jobs[0].split).values())
    stride = -(-token_count // jobs[0].trainer.eval_tokens)
    return [replace(job, stride=stride, trainer=replace(job.trainer, eval_tokens=_UNLIMITED_TOKENS)) for job in jobs]


def _score_model(model: ModelReference, job: EvaluationJob) -> ModelResults:
    log_info(f"Scoring {model.name}.")
    output = run_workers(job, None).results
    results = ({VALIDATION_TASK: output["held_out"]} if job.dataset else {}) | output["tasks"]
    vocabulary = compute_digest(read_json(job.model_config.tokenizer_directory / "tokenizer.json")["model"]["vocab"])
    task_results = {name: TaskResult(*result) for name, result in results.items()}
    return ModelResults(model.name, task_results, vocabulary, output["details"])


def _get_token_limit(settings: Settings, data: EvaluationData | None) -> int:
    """Default to the run's trainer.eval_tokens for its validation split, and to no limit for data.path."""
    if "trainer.eval_tokens" in get_override_keys(settings.overrides) or not data:
        return settings.trainer.eval_tokens
    return data.inputs.settings.trainer.eval_tokens if data.part == "held_out" else _UNLIMITED_TOKENS


def _summarize_scores(evaluation: ModelResults) -> dict[str, Any]:
    tasks = dict(evaluation.results)
    validation = dict(tasks.pop(VALIDATION_TASK).scores) if VALIDATION_TASK in tasks else {}
    validation |= {"held_out_documents": validation.pop("items")} if validation else {}
    return {"model": evaluation.name, **validation, "tasks": {}, **summarize_results(tasks), **evaluation.details}


def _get_output_directory(settings: Settings) -> Path:
    if not settings.run_dir or parse_run_reference(settings.run_dir) or settings.sweep:
        return Path("outputs", "evaluations", compute_digest(sorted(settings.overrides))[:10])
    if (directory := Path(settings.run_dir).expanduser()).is_file():
        raise PipelineError(f"run_dir={directory} is a file, but must be a directory.")
    return directory


def _write_results(directory: Path, evaluations: list[ModelResults], results: dict[str, Any]) -> None:
    with ManagedDirectory(directory, _OWNER).replace_contents() as staging_dir:
        write_json(staging_dir / "results.json", {"format": _FORMAT, **results})
        with (staging_dir / "items.jsonl").open("w", encoding="utf-8") as file:
            for model in evaluations:
                for task, result in model.results.items():
                    lines = ({"model": model.name, "task": task, **item} for item in result.items)
                    file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    log_info(f"The scores are in {directory / 'results.json'}, and the per-item results in {directory / 'items.jsonl'}")
