"""task=benchmark: compare the built-in data loader with a PyTorch baseline, for each packer, on the user's corpus."""

from typing import Any, Literal

from pipeline.benchmark.result_output import print_results, write_results
from pipeline.benchmark.runner import build_cases, describe_environment, run_cases, sample_inputs, select_policies
from pipeline.model.hardware import select_hardware
from pipeline.model.torch_threads import limit_torch_threads
from pipeline.resolve.stored_settings import restore_resolved_settings
from pipeline.runs.managed_files import ManagedDirectory
from pipeline.settings.schema import Settings
from pipeline.settings.value_types import PositiveInt, StrOrList
from pipeline.tasks.run_context import open_run
from pipeline.utils.logging import log_info

FORMAT = 1
_QUICK_TOKENS = 500_000


def run(
    settings: Settings,
    mode: Literal["pretokenized", "tokenizing"],
    quick: bool,
    trials: PositiveInt,
    packers: StrOrList | None,
    max_tokens: PositiveInt,
) -> dict[str, Any]:
    policies = select_policies(packers, settings.choices["packer"])
    device = select_hardware(settings.trainer.device, "fp32").device
    trials, max_tokens = (1, min(max_tokens, _QUICK_TOKENS)) if quick else (trials, max_tokens)
    with limit_torch_threads(), open_run(settings) as (inputs, directory, _, _):
        name, output = f"benchmark-{mode}" + "-quick" * quick, ManagedDirectory(directory.path, "benchmark")
        files = {suffix: directory.path / f"{name}.{suffix}" for suffix in ("json", "csv", "html")}
        output.check_replaceable([files["json"].name, files["csv"].name])
        tokenizer = restore_resolved_settings(inputs, directory)[1]
        cases = build_cases(sample_inputs(settings, max_tokens), tokenizer, policies, mode == "tokenizing")
        results = run_cases(cases, trials, device)
        record: dict[str, Any] = {"format": FORMAT, "mode": mode, "quick": quick, "trials": trials, "gate": "passed"}
        record |= {"results": results} | describe_environment(inputs, tokenizer, device)
        write_results(record, files, output)
    print_results(results)
    log_info(f"\nThe report is in {files['html']}. The JSON and CSV files are in the same directory.")
    return record | {"run_dir": str(directory.path), "files": {suffix: str(path) for suffix, path in files.items()}}
