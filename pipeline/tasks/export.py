"""task=export: write a model in transformers or GGUF format for serving."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pipeline.errors import PipelineError
from pipeline.export.model_files import finalize_model_directory
from pipeline.model.environment import configure_libraries
from pipeline.model.torch_threads import limit_torch_threads
from pipeline.report.model_card import MODEL_CARD_FILE, format_model_card
from pipeline.runs.managed_files import ManagedDirectory
from pipeline.runs.run_directory import parse_run_reference
from pipeline.runs.stored_run import StoredRun
from pipeline.settings.schema import PretrainedModel, Settings
from pipeline.tasks.model_lookup import ModelReference, find_task_model
from pipeline.tokenizer.pretrained import save_pretrained
from pipeline.tokenizer.tokenizer import Tokenizer
from pipeline.utils.filesystem import write_json
from pipeline.utils.logging import format_table, log_info
from pipeline.utils.pretrained_source import PretrainedSource, fetch_optional_file
from pipeline.utils.run_filenames import SUMMARY_FILE
from pipeline.utils.stored_quantization import get_stored_quantization
from pipeline.utils.units import format_size


def run(
    settings: Settings,
    format: Literal["transformers", "gguf"],
    quantization: Literal["f16", "bf16", "q8_0", "q4_0"] | None,
) -> dict[str, Any]:
    if format == "transformers" and quantization in ("q8_0", "q4_0"):
        raise PipelineError(f"task.quantization={quantization} requires task.format=gguf.")
    model = find_task_model(settings)
    source, output_root = model.source, _get_output_root(settings, model)
    get_stored_quantization(source)
    if not source.revision and Path(source.name) == (output_root / format).resolve():
        raise PipelineError(f"The export would replace its source, {source.name}. Set another run_dir.")
    configure_libraries()
    export_model = _export_gguf if format == "gguf" else _export_transformers
    with limit_torch_threads():
        directory = ManagedDirectory(output_root / format)
        files = export_model(source, directory, quantization, settings.model.trust_remote_code)
    if format == "transformers" and (card := _get_model_card(model)):
        ManagedDirectory(output_root / format).write_file(MODEL_CARD_FILE, card)
        files.append(output_root / format / MODEL_CARD_FILE)
    rows = [[str(file), format_size(file.stat().st_size)] for file in files]
    log_info(f"The export is in {output_root / format}\n{format_table([['file', 'size'], *rows])}")
    return {"run_dir": str(output_root), "folder": str(output_root / format), "files": list(map(str, files))}


def _get_model_card(model: ModelReference) -> str | None:
    """Return the card of a run's final model. A checkpoint has other scores, and so has no card."""
    if not model.run or model.tag or not (model.run / SUMMARY_FILE).exists():
        return None
    run = StoredRun.read(model.run)
    return format_model_card(run, is_adapter=False) if run.summary["status"] == "finished" else None


def _get_output_root(settings: Settings, model: ModelReference) -> Path:
    """Return the directory that gets one subdirectory per export format."""
    _, source, run, tag, _ = model
    model_path = Path(settings.model.name if isinstance(settings.model, PretrainedModel) else "").expanduser()
    if run_dir := settings.run_dir:
        if not (reference := parse_run_reference(run_dir)):
            return Path(run_dir).expanduser()
        if not (run and reference.directory.samefile(run)):
            raise PipelineError(f"model.name={model_path} and run_dir={run_dir} are different models. Set only one.")
    root = Path("outputs", "exports", source.name) if source.revision else run or model_path
    return root / "exports" / f"at-{tag}" if tag else root


def _export_transformers(
    source: PretrainedSource, output: ManagedDirectory, precision: str | None, trust_code: bool
) -> list[Path]:
    from pipeline.export.dequantization import get_dequantized_source
    from pipeline.export.weights import copy_weights, find_weights

    weight_source = get_dequantized_source(source, needs_fp32=False)
    weights = find_weights(weight_source)
    with output.open_for_writing():
        source = replace(source, config=weight_source.config)
        _write_model_metadata(source, output.scratch_dir / "model", trust_code, with_other_files=True)
        copy_weights(weights, output.scratch_dir / "model", precision)
        return output.commit_files(output.scratch_dir / "model", remove_stale=True)


def _export_gguf(
    source: PretrainedSource, output: ManagedDirectory, quantization: str | None, trust_code: bool
) -> list[Path]:
    from pipeline.export.dequantization import get_dequantized_source
    from pipeline.export.gguf.architecture import Architecture
    from pipeline.export.gguf.vocabulary import GgufVocabulary
    from pipeline.export.gguf.writer import MODELFILE, write_gguf
    from pipeline.export.weights import find_weights, get_main_dtype

    if source.head_type == "sequence":
        raise PipelineError(f"task.format=gguf requires a language model, but {source.name} has a classification head.")
    architecture = Architecture.from_pretrained(source)
    with output.open_for_writing():
        tokenizer = _write_model_metadata(source, output.scratch_dir / "model", trust_code, with_other_files=False)
        vocabulary = GgufVocabulary(tokenizer, architecture.config.vocab_size)
        weights = find_weights(get_dequantized_source(source, needs_fp32=False))
        quantization = quantization or ("bf16" if get_main_dtype(weights) == "BF16" else "f16")
        file = output.scratch_dir / "gguf" / f"model-{quantization}.gguf"
        output.check_replaceable([file.name, MODELFILE])
        file.parent.mkdir()
        write_gguf(file, architecture, vocabulary, weights, quantization)
        if not file.with_name(MODELFILE).exists():  # a stale Modelfile would refer to the new weights
            output.remove_file(MODELFILE)
        return output.commit_files(file.parent, remove_stale=False)


def _write_model_metadata(
    source: PretrainedSource, directory: Path, trust_code: bool, with_other_files: bool
) -> Tokenizer:
    """Write the config and tokenizer files as a training run does, regardless of the model's origin."""
    from pipeline.model.serialization import get_stop_tokens

    directory.mkdir()
    save_pretrained(source, directory, trust_code, None, ())
    write_json(directory / "config.json", source.config)
    if file := fetch_optional_file(source, "generation_config.json"):
        shutil.copyfile(file, directory / file.name)
    tokenizer = Tokenizer(directory)
    stop_ids = (
        []
        if source.head_type != "causal_lm"
        else get_stop_tokens(tokenizer, (directory / "chat_template.jinja").exists())
    )
    finalize_model_directory(directory, tokenizer, stop_ids, source if with_other_files else None)
    return tokenizer
