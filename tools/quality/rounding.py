#!/usr/bin/env python3
"""Measures what the cards' shortcuts for a prompt add to the KL divergence from the unconverted model.

It gives the figures of docs/quality.md. Without two cards, run it under `tools/sim 5060ti-3060`, which rounds as
they do. Each chunk of the two texts beside this file starts from an empty context.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HERE = Path(__file__).resolve().parent
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
CARDS = ["--devices", "cuda:0,cuda:1", "--split-mode", "tensor", "--tensor-split", "1,1"]
EXACT = ["--exact-prefill", "--exact-exchange"]
SHORTCUTS = {"kernel": ["--exact-exchange"], "exchange": ["--exact-prefill"], "both": []}
CHUNK = 256

Floats = NDArray[np.float64]


class Piebald:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder

    def run(self, *arguments: str | Path) -> str:
        finished = subprocess.run([self.binary, *arguments], capture_output=True, text=True, check=False)
        if finished.returncode:
            raise SystemExit(finished.stderr)
        return finished.stdout

    def chunks(self, model: str, count: int) -> list[list[int]]:
        """Each starts at a paragraph."""
        texts = [(HERE / name).read_text() for name in ("evaluation.txt", "calibration.txt")]
        chunks, prompt = [], ""
        for paragraph in "\n\n".join(texts).split("\n\n"):
            prompt += paragraph + "\n\n"
            if len(prompt) >= 4 * CHUNK:
                answer = self.run(
                    "run", "--json", "--raw", "-n", "1", "--devices", "cpu", "-m", model, "-p", prompt
                )
                if len(tokens := json.loads(answer)["prompt_tokens"]) >= CHUNK:
                    chunks.append(tokens[:CHUNK])
                    prompt = ""
            if len(chunks) == count:
                break
        return chunks

    def log_probabilities(self, model: str | Path, tokens: list[int], *options: str) -> Floats:
        out = self.folder / "logits.npy"
        self.run("logits", "-m", model, "--tokens", ",".join(map(str, tokens)), "-o", out, *options)
        logits: Floats = np.load(out).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=HERE.parent.parent / "target/release/piebald")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--types", nargs="+", default=["q4_k", "q6_k"])
    parser.add_argument("--shortcuts", nargs="+", choices=SHORTCUTS, default=list(SHORTCUTS))
    parser.add_argument("--chunks", type=int, default=12, help=f"at most so many, of {CHUNK} tokens")
    options = parser.parse_args()
    arms = [EXACT, *(SHORTCUTS[name] for name in options.shortcuts)]

    print(f"| Model | Type | Positions | Tokens | Exact | {' | '.join(options.shortcuts)} |")
    print("|---" * (4 + len(arms)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        piebald, converted = Piebald(options.binary, Path(folder)), Path(folder) / "model.gguf"
        for model in options.models:
            chunks = piebald.chunks(model, options.chunks)
            bases = [piebald.log_probabilities(model, tokens, "--devices", "cpu") for tokens in chunks]
            for dtype in options.types:
                piebald.run(
                    "quantize", "-m", model, "--quant", dtype, "--output-type", "f16", "-o", converted
                )
                # By arm, chunk and position.
                kl = np.zeros((len(arms), len(chunks), CHUNK))
                for arm, chunk in np.ndindex(kl.shape[:2]):
                    ours = piebald.log_probabilities(converted, chunks[chunk], *CARDS, *arms[arm])
                    kl[arm, chunk] = (np.exp(bases[chunk]) * (bases[chunk] - ours)).sum(axis=1)
                for name, part in (("0", kl[:, :, :1]), ("The rest", kl[:, :, 1:])):
                    exact, *others = part.reshape(len(arms), -1)
                    added = [(other - exact) / exact.mean() for other in others]
                    cells = [f"{a.mean():+.1%} ± {a.std() / np.sqrt(a.size):.1%}" for a in added]
                    row = [model.split("/")[-1], dtype, name, str(exact.size), f"{exact.mean():.4f}", *cells]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
