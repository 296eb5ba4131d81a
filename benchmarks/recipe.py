"""Compare the pretraining recipe that `auto` selects with its alternative, on corpora that it was not tuned on."""

import argparse
import tempfile
from pathlib import Path

from corpora import copy_first_records
from results import report_results

import pipeline

RECIPES = {"`auto`": [], "Alternative": ["model.init=normal", "optim.orthogonalization=newton_schulz"]}
HALF_SIZE = ["model.layers=2", "model.width=128", "model.heads=2", "model.kv_heads=2", "model.mlp_width=336"]
MODELS = {
    "2 layers of width 128": [*HALF_SIZE, "seq_len=128", "trainer.steps=150"],
    "`tiny`": ["seq_len=128", "trainer.steps=100"],
}
VOCABULARY_SIZES = {"prose.jsonl": 2048, "uniprot.txt": 512}
COMMON_OVERRIDES = ["trainer.eval_every=0", "trainer.eval_tokens=32768", "trainer.save_every=0", "wandb.mode=disabled"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the output directory of corpora.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, rows = parser.parse_args(), {}
    for corpus, vocabulary_size in VOCABULARY_SIZES.items():
        with tempfile.TemporaryDirectory() as directory:
            data = [f"data.path={copy_first_records(args.corpora / corpus, Path(directory))}"]
            data += [f"tokenizer.vocab_size={vocabulary_size}", f"cache_dir={directory}/cache", *COMMON_OVERRIDES]
            for model, shape in MODELS.items():
                results = rows[f"`{corpus}`, {model}"] = [{} for _ in args.seeds]
                for seed, result in zip(args.seeds, results, strict=True):
                    for name, recipe in RECIPES.items():
                        run_dir = tempfile.mkdtemp(dir=directory)
                        summary = pipeline.run([*data, *shape, *recipe, f"seed={seed}", f"run_dir={run_dir}"])
                        result[name] = summary["val_bpb"]
    report_results("recipe", rows)


if __name__ == "__main__":
    main()
