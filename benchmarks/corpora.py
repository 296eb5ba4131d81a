"""Build the benchmark corpora in a directory outside the project. Needs apt-get and dpkg; run `apt-get update` first.

    corpora.py real DIR                 kernel_docs.jsonl, the same as paragraphs.jsonl, uniprot.fasta, uniprot.txt
    corpora.py openings DIR             kernel_openings.jsonl: each page's first paragraph, labelled with its directory
    corpora.py prose DIR                prose.jsonl: dictionaries and manuals, in English and German
    corpora.py proteins DIR MEGABYTES   proteins_<MEGABYTES>mb.txt, one sequence a line

`real` unpacks linux-doc-6.1 (the kernel's manual, GPL-2.0) and mmseqs2-examples (20,000 UniProt sequences,
CC BY 4.0). `proteins` is synthetic: windows of the real residues, of mean length 250, with 30% of each resampled,
so that all lines are distinct.
"""

import argparse
import gzip
import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

BLOCK_BYTES = 8_000_000
MEAN_LENGTH = 250
MUTATION_RATE = 0.3
DICTIONARIES = ["dict-gcide", "dict-wn", "dict-foldoc", "dict-freedict-deu-eng", "dict-freedict-eng-deu"]
MANUALS = ["linux-doc-6.1", "python3.11-doc"]
LINES_PER_PAGE = 200


@contextmanager
def extract_packages(*packages: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=directory, check=True)
        for package in Path(directory).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, directory], check=True)
        yield Path(directory)


def write_documents(path: Path, documents: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as output_file:
        output_file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)


def read_manual_pages(root: Path) -> Iterator[str]:
    return (page.read_text(encoding="utf-8") for page in sorted(root.rglob("*.rst.txt")))


def read_dictionary_pages(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.dict.dz")):
        lines = gzip.decompress(path.read_bytes()).decode(errors="replace").splitlines(keepends=True)
        yield from ("".join(lines[start : start + LINES_PER_PAGE]) for start in range(0, len(lines), LINES_PER_PAGE))


def write_real_corpora(directory: Path) -> None:
    with extract_packages("linux-doc-6.1", "mmseqs2-examples") as root:
        write_documents(directory / "kernel_docs.jsonl", read_manual_pages(root))
        paragraphs = (part for page in read_manual_pages(root) for part in page.split("\n\n") if part.strip())
        write_documents(directory / "paragraphs.jsonl", paragraphs)
        fasta = gzip.decompress(next(root.rglob("DB.fasta.gz")).read_bytes()).decode()
    (directory / "uniprot.fasta").write_text(fasta)
    records = (record.partition("\n")[2].replace("\n", "") for record in ("\n" + fasta).split("\n>")[1:])
    (directory / "uniprot.txt").write_text("\n".join(records) + "\n")


def write_page_openings(directory: Path) -> None:
    with extract_packages("linux-doc-6.1") as root, (directory / "kernel_openings.jsonl").open("w") as output_file:
        sources = next(root.rglob("_sources"))
        for page in sorted(sources.glob("*/**/*.rst.txt")):
            paragraphs = (part for part in page.read_text(encoding="utf-8").split("\n\n") if part[:1].isalpha())
            prose = (" ".join(part.split()) for part in paragraphs if part.rstrip().endswith("."))
            if text := next((text for text in prose if 40 <= len(text) <= 1000), None):
                print(json.dumps({"text": text, "label": page.relative_to(sources).parts[0]}), file=output_file)


def write_prose(directory: Path) -> None:
    with extract_packages(*DICTIONARIES, *MANUALS) as root:
        write_documents(directory / "prose.jsonl", [*read_dictionary_pages(root), *read_manual_pages(root)])


def write_proteins(directory: Path, megabytes: int) -> None:
    if not (directory / "uniprot.txt").exists():
        write_real_corpora(directory)
    residues = np.frombuffer((directory / "uniprot.txt").read_bytes().replace(b"\n", b""), np.uint8)
    rng = np.random.default_rng(0)
    remaining_bytes = megabytes * 1_000_000
    with (directory / f"proteins_{megabytes}mb.txt").open("wb") as output_file:
        while remaining_bytes >= MEAN_LENGTH:
            count = min(remaining_bytes, BLOCK_BYTES) // MEAN_LENGTH
            lengths = 20 + rng.gamma(2.0, (MEAN_LENGTH - 20) / 2, count).astype(np.int64)
            ends = lengths.cumsum()
            shifts = rng.integers(0, len(residues) - lengths) - (ends - lengths)
            block = residues[np.arange(ends[-1]) + shifts.repeat(lengths)]
            mutated_indices = np.flatnonzero(rng.random(len(block), np.float32) < MUTATION_RATE)
            block[mutated_indices] = residues[rng.integers(0, len(residues), len(mutated_indices))]
            block[ends - 1] = ord("\n")
            output_file.write(block.tobytes())
            remaining_bytes -= len(block)


def copy_first_records(corpus: Path, directory: Path, max_bytes: int = 25_100_000) -> Path:
    with corpus.open("rb") as file:
        (directory / corpus.name).write_bytes(b"".join(file.readlines(max_bytes)))
    return directory / corpus.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", choices=["real", "openings", "prose", "proteins"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("megabytes", type=int, nargs="?", default=100)
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    if args.corpus == "real":
        write_real_corpora(args.directory)
    elif args.corpus == "openings":
        write_page_openings(args.directory)
    elif args.corpus == "prose":
        write_prose(args.directory)
    else:
        write_proteins(args.directory, args.megabytes)


if __name__ == "__main__":
    main()
