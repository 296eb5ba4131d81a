"""task=generate: complete a prompt or a prompt file, chat interactively, or fill masks."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import PipelineError
from pipeline.inference.completion_rows import iter_prompts
from pipeline.inference.completion_types import SamplingParams
from pipeline.jobs import GenerationJob, ParentProcessMemory
from pipeline.model.config import ModelConfig
from pipeline.model.environment import configure_libraries
from pipeline.model.torch_threads import limit_torch_threads
from pipeline.resolve.prompt_format import is_chat_model
from pipeline.resolve.reward_functions import resolve_reward_functions
from pipeline.runs.completion_file import CompletionFile
from pipeline.settings.schema import Settings
from pipeline.settings.value_types import Auto, KeepRule, NonEmptyStr, NonNegativeFloat, PositiveFraction, PositiveInt
from pipeline.tasks.model_lookup import build_model_config, find_task_model, hash_inference_inputs
from pipeline.tokenizer.tokenizer import Tokenizer
from pipeline.utils.filesystem import compute_digest
from pipeline.utils.logging import escape_control_chars, format_count, format_table, log_info, log_warning
from pipeline.workers.fork_server import preload_torch
from pipeline.workers.launcher import run_workers


class _PromptFile(NamedTuple):
    path: Path
    mtime_ns: int
    prompt_count: int
    digest: str
    column_names: list[str]


def run(
    settings: Settings,
    prompt: str | None,
    prompts: NonEmptyStr | None,
    output: NonEmptyStr | None,
    chat: bool | Auto,
    system: NonEmptyStr | None,
    max_tokens: PositiveInt,
    temperature: NonNegativeFloat,
    top_k: PositiveInt | None,
    top_p: PositiveFraction,
    samples: PositiveInt,
    keep: KeepRule,
) -> dict[str, Any]:
    if (prompts and prompt is not None) or (output and not prompts):
        raise PipelineError("Set either task.prompt or task.prompts. task.output requires task.prompts.")
    _validate_selection(settings, bool(prompts), samples, keep)
    memory = ParentProcessMemory.from_current_process()
    if prompts:
        preload_torch(bool(settings.trainer.memory))
    prompt_file = _scan_prompts(Path(prompts).expanduser()) if prompts else None
    model = find_task_model(settings)
    model_config = build_model_config(settings, model.source)
    if model_config.head_type == "sequence":
        raise PipelineError(f"{model.name} has a classification head, and is not a language model. Use task=predict.")
    if chat == "auto":
        chat = is_chat_model(model.name, model_config.tokenizer_directory)
    results = {"run_dir": model.run and str(model.run)}
    if not prompt_file:
        lines = _read_stdin_lines() if prompt is None else iter([prompt])
        sampling = SamplingParams(max_tokens, temperature, top_k, top_p)
        replies = _generate_interactively(settings, model_config, lines, chat, system, sampling)
        with limit_torch_threads():
            return results | {"samples": list(replies)}
    if model_config.head_type == "masked_lm" and (samples > 1 or settings.reward.functions):
        raise PipelineError(f"task.samples and reward.functions require a causal model, but {model.name} fills masks.")
    if samples > 1 and not temperature:
        log_warning(f"With task.temperature=0, the task.samples={samples} completions of a prompt are identical.")

    options: dict[str, Any] = {"chat": chat, "system": system, "seed": settings.seed, "max_tokens": max_tokens}
    options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "sample_count": samples, "keep": keep}
    functions = resolve_reward_functions(settings)
    fingerprint = compute_digest(
        *hash_inference_inputs(settings, model.source),
        functions and functions.cache_key,
        prompt_file.digest,
        options,
    )
    path = Path(output).expanduser() if output else Path("outputs", "generations", f"{fingerprint[:10]}.jsonl")
    completions = CompletionFile(path.absolute(), fingerprint)
    completions.check_ownership()
    job = GenerationJob(
        model_config=model_config,
        trainer=settings.trainer,
        launch=settings.launch,
        command_memory=memory.with_training_estimate(has_wandb=False),
        fingerprint=fingerprint,
        prompts_path=prompt_file.path,
        prompts_mtime_ns=prompt_file.mtime_ns,
        prompt_count=prompt_file.prompt_count,
        column_names=prompt_file.column_names,
        completions=completions,
        reward_functions=functions,
        **options,
    )
    row_count = run_workers(job, None).results["rows"]
    if keep == "all":
        log_info(f"Wrote {format_count(row_count, 'completion')} to {path}")
    else:
        completion_count_text = format_count(job.prompt_count * samples, "completion")
        log_info(f"task.keep={keep} wrote {format_count(row_count, 'row')} from {completion_count_text} to {path}")
    return results | {"output": str(path), "prompts": job.prompt_count, "rows": row_count}


def _validate_selection(settings: Settings, has_prompt_file: bool, samples: int, keep: KeepRule) -> None:
    if not has_prompt_file and (samples > 1 or keep != "all"):
        raise PipelineError(f"task.samples={samples} with task.keep={keep} requires task.prompts, a file of prompts.")
    if keep != "all" and not settings.reward.functions:
        raise PipelineError(f"task.keep={keep} requires reward.functions, such as reward.functions=json_valid.")
    if keep == "pairs" and samples < 2:
        raise PipelineError(f"task.keep=pairs requires task.samples of at least 2; got {samples}.")


def _scan_prompts(path: Path) -> _PromptFile:
    """Validate every record before the model is loaded."""
    prompt_count, digest, column_names = 0, "", dict[str, None]()
    mtime_ns = path.stat().st_mtime_ns if path.exists() else 0
    for record, fields in iter_prompts(path):
        prompt_count += 1
        digest = compute_digest(digest, json.dumps(fields, default=str))
        column_names.update(dict.fromkeys(record.columns))
    if not prompt_count:
        raise PipelineError(f"{path} contains no prompts.")
    return _PromptFile(path, mtime_ns, prompt_count, digest, list(column_names))


def _generate_interactively(
    settings: Settings,
    model_config: ModelConfig,
    lines: Iterator[str],
    is_chat: bool,
    system: str | None,
    sampling: SamplingParams,
) -> Iterator[dict[str, Any]]:
    configure_libraries()
    import torch

    from pipeline.inference.conversation import Conversation
    from pipeline.inference.fill_mask import fill_masks
    from pipeline.model.build import build_model_spec, load_pretrained
    from pipeline.model.hardware import select_hardware

    hardware = select_hardware(settings.trainer.device, settings.trainer.precision)
    tokenizer = Tokenizer(model_config.tokenizer_directory)
    spec = build_model_spec(model_config, tokenizer, hardware, 1)
    model = load_pretrained(spec, hardware.dtype, device_map=hardware.device)
    conversation = Conversation(model, model_config.tokenizer_directory, is_chat, system)
    torch.manual_seed(settings.seed)
    for line in lines:
        if model_config.head_type == "masked_lm":
            result = fill_masks(model, tokenizer, line, model_config.context_length)
            rows = [
                [f"mask {index}", *(f"{entry['token']} {entry['chance']:.0%}" for entry in predictions)]
                for index, predictions in enumerate(result["masks"], 1)
            ]
            header = ["rank", *map(str, range(1, len(result["masks"][0]) + 1))]
            log_info(f"{result['text']}\n{format_table([header, *rows])}")
            yield {"prompt": line, **result}
            continue
        if not is_chat:
            _write_stdout(line)
        yield {"prompt": line, "text": conversation.generate_reply(line, sampling, _write_stdout)}
        _write_stdout("\n")


def _write_stdout(text: str) -> None:
    print(escape_control_chars(text), end="", flush=True)


def _read_stdin_lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
