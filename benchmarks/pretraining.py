"""Time how long pipeline's defaults take to reach the validation bits per byte of 600 Trainer steps with AdamW.

Both use the same tokenizer, one epoch's rows, and bf16 if the CPU supports it. Both saved models are scored with plain
transformers on the full validation set.
The learning-rate schedule depends on the step count, so pipeline's count is fixed in `STEPS` and the result is checked.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from corpora import copy_first_records
from results import report_results
from timing import print_table
from training_runs import HAS_BF16, RunMeasurement, run_peer, run_pipeline

from pipeline.data.dataset import Batches
from pipeline.resolve.dataset import get_dataset
from pipeline.resolve.inputs import find_inputs
from pipeline.resolve.tokenizer import get_tokenizer
from pipeline.settings.compose import compose

STEPS = {"kernel_docs.jsonl": 140, "prose.jsonl": 205}  # pipeline's step count, on each corpus's first 25 MB
PRECISION = "bf16" if HAS_BF16 else "fp32"


class PretrainingBenchmark:
    def __init__(self, corpus: Path, directory: Path) -> None:
        self.directory, self.data = directory, f"data.path={corpus}"
        (self.validation,) = self.build_dataset(0).open_validation().values()

    def build_dataset(self, seed: int):
        inputs = find_inputs(compose([self.data, f"cache_dir={self.directory}/cache", f"seed={seed}"]))
        return get_dataset(inputs, get_tokenizer(inputs))

    def train_peer(self, lr: float, seed: int) -> tuple[RunMeasurement, float, int]:
        batches, rows = self.build_dataset(seed).open_batches(), self.directory / "rows.npy"
        np.save(rows, np.concatenate([batch.inputs for batch in batches]))
        run = run_peer(self.directory / "run", "trainer.py", rows, "--rate", lr, "--seed", seed, *["--bf16"] * HAS_BF16)
        return run, *self.score_model(self.directory / "run" / "model")

    def train_pipeline(self, steps: int, seed: int) -> tuple[RunMeasurement, float, int]:
        overrides = [f"trainer.steps={steps}", f"trainer.precision={PRECISION}", f"seed={seed}"]
        run = run_pipeline(self.directory / "run", self.data, *overrides)
        return run, *self.score_model(self.directory / "run" / "model")

    @torch.no_grad()
    def score_model(self, directory: Path) -> tuple[float, int]:
        """Return the bits per byte and the parameter count."""
        model, nats = transformers.AutoModelForCausalLM.from_pretrained(directory), 0.0
        for batch in Batches([self.validation], 1):
            starts = np.flatnonzero(batch.positions[0] == 0)[1:].tolist()
            inputs, targets = (torch.from_numpy(part[0]).tensor_split(starts) for part in (batch.inputs, batch.targets))
            for tokens, labels in zip(inputs, targets, strict=True):
                if (labels >= 0).any():
                    logits = model(tokens[None]).logits[0]
                    nats += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        return nats / math.log(2) / self.validation.store.text_bytes, model.num_parameters()


def compare_trainers(table_name: str, benchmark: PretrainingBenchmark, steps: int, args: argparse.Namespace) -> None:
    grid = {lr: benchmark.train_peer(lr, args.seeds[0]) for lr in args.rates}
    if len(grid) > 1:
        print_table(
            ["Trainer's learning rate", "Bits per byte"],
            [[f"{lr:g}", f"{result[1]:.4f}"] for lr, result in grid.items()],
        )
    lr = min(grid, key=lambda lr: grid[lr][1])
    if len(grid) > 1 and lr in (min(grid), max(grid)):
        raise SystemExit(f"Trainer's best learning rate, {lr:g}, is at the edge of the grid. Extend --rates.")
    rows, pairs = {"pipeline": [], "`Trainer`": []}, []
    for seed in args.seeds:
        peer = grid[lr] if seed == args.seeds[0] else benchmark.train_peer(lr, seed)
        candidate = benchmark.train_pipeline(steps, seed)
        pairs.append((peer, candidate))
        for results, (run, bits, _) in zip(rows.values(), (candidate, peer), strict=True):
            results.append(run.to_result() | {"Steps": run.steps[-1]["step"], "Bits per byte": bits})
    report_results(table_name, rows)
    if any(candidate[1] > peer[1] for peer, candidate in pairs):
        raise SystemExit(f"{steps} steps did not reach Trainer's result with every seed.")
    if any(candidate[2] > peer[2] for peer, candidate in pairs):
        raise SystemExit("pipeline's model has more parameters than Trainer's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the output directory of corpora.py")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[2e-3], help="Trainer's learning rates; 2e-3 beat 1e-3 and 4e-3"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as directory:
            benchmark = PretrainingBenchmark(copy_first_records(args.corpora / name, Path(directory)), Path(directory))
            compare_trainers(f"pretraining-{Path(name).stem}", benchmark, STEPS[name], args)


if __name__ == "__main__":
    main()
