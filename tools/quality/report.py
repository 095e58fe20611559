#!/usr/bin/env python3
"""Measures types chosen matrix by matrix against one type for all, and draws the plot of docs/quality.md.

    tools/quality/report.py measure    # runs the models, and writes results.json beside this file
    tools/quality/report.py draw       # prints the tables, and writes docs/quality.svg, from results.json

`measure` downloads 7 GB, and takes over an hour on one core. It needs llama-quantize on PATH. Both steps fail if a
ratio is above its limit. The three texts beside this file were written for it by a language model.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
RESULTS = HERE / "results.json"

# Each model with its types of 4.5 and of 5.5 bits. The 135M's rows of 576 can't hold K-quants.
MODELS = {
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "iq4_nl", "q5_0"),
    "GPT-2": ("openai-community/gpt2", "q4_k", "q5_k"),
    "Granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "q4_k", "q5_k"),
    "SmolLM2-1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "q4_k", "q5_k"),
}
SIZES = ["4.5", "5", "5.5"]
TWO_DEVICES = ["--devices", "cpu,cpu", "--split-mode", "tensor", "--tensor-split", "38,27"]
CHUNK, SKIP = 512, 32
PRESET, FILE = "llama.cpp's Q4_K_M", "quantize --bits"
# A model or all, an arm, the arm that it is held against, and the most that their ratio may be.
LIMITS = [
    *[
        (None, f"{kind} {size}", f"uniform {size}", 1.03)
        for kind in ("prior", "measured")
        for size in SIZES[::2]
    ],
    ("SmolLM2-135M", "measured 5.5", "uniform 5.5", 0.6),
    ("SmolLM2-1.7B", "measured 5", "uniform 4.5", 0.62),
    ("SmolLM2-1.7B", FILE, PRESET, 0.85),
]


@dataclass
class Result:
    model: str
    arm: str
    weight_bytes: int
    bits: float
    kl: float
    kl_error: float
    prose_kl: float
    code_kl: float


def log_probabilities(path: Path) -> NDArray[np.float32]:
    """Of the positions that `piebald eval --skip` scores."""
    logits: NDArray[np.float32] = np.load(path)[SKIP:-1]
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


class Trial:
    """One model's runs. Its importance files and unconverted logits are made once, and stay in `folder`.

    `piebald eval` would run the unconverted model again for each arm, and can't compare two files.
    """

    def __init__(self, name: str, binary: Path, folder: Path, threads: str) -> None:
        self.name, self.model, self.binary, self.folder = name, MODELS[name][0], binary, folder
        self.threads = ["-t", threads]
        self.chunks = [*self.first_chunks("evaluation.txt"), *self.first_chunks("code.txt")]

    def run(self, *arguments: str | Path, cache: str = "") -> str:
        environment = {**os.environ, **({"PIEBALD_CACHE_DIR": cache} if cache else {})}
        command = [self.binary, *arguments, *self.threads]
        finished = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
        if finished.returncode:
            raise SystemExit(finished.stderr)
        return finished.stdout

    def first_chunks(self, text: str) -> list[str]:
        content = (HERE / text).read_text()
        step = min(len(content) // 2, 2800)
        chunks = []
        for start in (0, step):
            prompt = content[start : start + step]
            answer = self.run("run", "--json", "--raw", "-n", "0", "-m", self.model, "-p", prompt)
            chunks.append(",".join(map(str, json.loads(answer)["prompt_tokens"][:CHUNK])))
        return chunks

    def made(self, suffix: str, *command: str | Path) -> Path:
        path = self.folder / f"{self.name}.{suffix}"
        if not path.exists():
            self.run(*command, "-m", self.model, "-o", path)
        return path

    def importance(self, kind: str) -> Path:
        command: list[str | Path] = ["imatrix", "--devices", "cpu", "-f", HERE / "calibration.txt"]
        return self.made(f"{kind}.imatrix", *command, *(["--measure"] if kind == "measured" else []))

    def plan(self, *flags: str | Path) -> tuple[int, float]:
        """The bytes of the weights, and the mean bits of the matrices."""
        plan = json.loads(self.run("plan", "--json", "--spec-type", "none", "-c", str(CHUNK), *flags))
        return sum(device["weight_bytes"] for device in plan["devices"]), plan["models"][0]["bits"]

    def score(self, arm: str, *flags: str | Path) -> Result:
        divergences = []
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            out = Path(scratch) / "logits.npy"
            for at, tokens in enumerate(self.chunks):
                base = log_probabilities(
                    self.made(f"{at}.npy", "logits", "--devices", "cpu", "--tokens", tokens)
                )
                self.run("logits", "--tokens", tokens, "-o", out, "-c", str(CHUNK), *flags, cache=scratch)
                divergences.append(
                    (np.exp(base) * (base - log_probabilities(out))).sum(axis=1, dtype=np.float64)
                )
        every = np.concatenate(divergences)
        prose, code = (float(np.concatenate(half).mean()) for half in (divergences[:2], divergences[2:]))
        error = float(every.std() / math.sqrt(len(every)))
        return Result(self.name, arm, *self.plan(*flags), float(every.mean()), error, prose, code)

    def arm(self, arm: str) -> Result:
        if arm in (PRESET, FILE):
            return self.score(arm, "-m", self.file(arm), "--devices", "cpu")
        kind, size = arm.split()
        types = ["--quant", MODELS[self.name][1 + (size == "5.5")]] if kind == "uniform" else ["--bits", size]
        importance = self.importance("measured" if kind == "measured" else "prior")
        return self.score(arm, "-m", self.model, *TWO_DEVICES, *types, "--imatrix", importance)

    def file(self, arm: str) -> Path:
        """llama.cpp's preset, or a file that is no larger. Both have the head in q6_k, and the same importance."""
        importance, preset, own = (
            self.importance("measured"),
            *(self.folder / f"{self.name}.{kind}.gguf" for kind in ("preset", "own")),
        )
        if not preset.exists():
            source = self.made("gguf", "quantize")
            subprocess.run(
                ["llama-quantize", "--imatrix", importance, source, preset, "Q4_K_M"],
                check=True,
                capture_output=True,
            )
        if arm == PRESET:
            return preset
        size = ["--bits", str(self.plan("-m", preset, "--devices", "cpu")[1]), "--output-type", "q6_k"]
        self.run("quantize", "-m", self.model, *size, "--imatrix", importance, "-o", own)
        return own


def arms_of(model: str) -> list[str]:
    arms = [
        "uniform 4.5",
        "uniform 5.5",
        *(f"{kind} {size}" for kind in ("measured", "prior") for size in SIZES),
    ]
    return arms + [PRESET, FILE] * (model == "SmolLM2-1.7B")


def print_table(model: str, arms: dict[str, Result]) -> None:
    print(f"\n| {model} | Bits | MB | KL divergence | On prose | On code |\n|---|---|---|---|---|---|")
    for own in arms.values():
        size = f"{own.bits:.2f} | {own.weight_bytes / 1e6:.1f}"
        print(
            f"| {own.arm} | {size} | {own.kl:.4f} ± {own.kl_error:.4f} | {own.prose_kl:.4f} | {own.code_kl:.4f} |"
        )


def keeps_limits(model: str, arms: dict[str, Result]) -> bool:
    ratios = [(a, b, arms[a].kl / arms[b].kl, most) for only, a, b, most in LIMITS if only in (None, model)]
    for arm, other, ratio, most in ratios:
        print(f"{model}: {arm} over {other} is {ratio:.3f}, {'within' if ratio <= most else 'ABOVE'} {most}")
    return all(ratio <= most for _, _, ratio, most in ratios)


WIDTH, HEIGHT = 400, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 380, 36, 250
SERIES = {
    "uniform": ("one type", "#555"),
    "prior": ("--bits, without costs", "#c2410c"),
    "measured": ("--bits, with measured costs", "#1d4ed8"),
}


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"/>'


def panel(model: str, arms: dict[str, Result]) -> list[str]:
    """KL divergence on a logarithmic scale against size."""
    floor = min(result.kl for result in arms.values()) / 1.3
    ceiling = max(result.kl for result in arms.values()) * 1.3

    def across(bits: float) -> float:
        return LEFT + (RIGHT - LEFT) * (bits - 4.4) / 1.2

    def up(kl: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(kl / floor) / math.log(ceiling / floor)

    shapes = [
        text((LEFT + RIGHT) / 2, 20, f"{model}: mean KL divergence"),
        line(LEFT, BOTTOM, RIGHT, BOTTOM, "#222"),
    ]
    shapes.append(text((LEFT + RIGHT) / 2, BOTTOM + 36, "bits a weight"))
    for tick in (digit * 10.0**power for power in range(-5, 1) for digit in (1, 2, 5)):
        if floor <= tick <= ceiling:
            shapes += [
                line(LEFT, up(tick), RIGHT, up(tick), "#ddd"),
                text(LEFT - 6, up(tick) + 4, f"{tick:g}", "end"),
            ]
    for size in SIZES:
        x = across(float(size))
        shapes += [line(x, BOTTOM, x, BOTTOM + 4, "#222"), text(x, BOTTOM + 18, size)]
    for row, (kind, (label, colour)) in enumerate(SERIES.items()):
        places = [(across(own.bits), up(own.kl)) for arm, own in arms.items() if arm.startswith(kind)]
        # There is no one type between the two, so no line joins them.
        is_uniform = kind == "uniform"
        shapes += [line(*low, *high, colour) for low, high in pairwise(places) if not is_uniform]
        style = f'r="7" fill="none" stroke="{colour}"' if is_uniform else f'r="3.5" fill="{colour}"'
        shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" {style}/>' for x, y in places]
        shapes.append(text(RIGHT, TOP + 12 + 15 * row, label, "end", colour))
    return shapes


def draw(results: dict[str, dict[str, Result]]) -> None:
    size = f'width="{2 * WIDTH}" height="{2 * HEIGHT}"'
    svg = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    svg.append(f'<rect {size} fill="white"/>')
    for index, (model, arms) in enumerate(results.items()):
        place = f"translate({index % 2 * WIDTH} {index // 2 * HEIGHT})"
        svg += [f'<g transform="{place}">', *panel(model, arms), "</g>"]
    (ROOT / "docs" / "quality.svg").write_text("\n".join([*svg, "</svg>\n"]))


def stored_results() -> dict[str, dict[str, Result]]:
    stored = {(own["model"], own["arm"]): Result(**own) for own in json.loads(RESULTS.read_text())}
    return {
        name: {arm: stored[name, arm] for arm in arms_of(name) if (name, arm) in stored} for name in MODELS
    }


def measure(trial: Trial, wanted: list[str] | None) -> None:
    for arm in arms_of(trial.name):
        if wanted is None or arm in wanted:
            result = trial.arm(arm)
            print(result, flush=True)
            results = stored_results()
            results[trial.name][arm] = result
            rows = [json.dumps(asdict(own)) for arms in results.values() for own in arms.values()]
            RESULTS.write_text("[\n" + ",\n".join(rows) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "draw"])
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "release" / "piebald")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--arms", nargs="+", choices=arms_of("SmolLM2-1.7B"), help="measure only these again")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "target" / "quality", help="for what runs share"
    )
    parser.add_argument("--threads", default="0")
    arguments = parser.parse_args()
    if arguments.step == "measure":
        arguments.folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            measure(Trial(name, arguments.binary, arguments.folder, arguments.threads), arguments.arms)
    results = stored_results()
    lacking = [f"{name}: {arm}" for name, arms in results.items() for arm in arms_of(name) if arm not in arms]
    if lacking:
        raise SystemExit(f"{len(lacking)} arms have no result yet, such as {lacking[0]}")
    draw(results)
    for model, arms in results.items():
        print_table(model, arms)
    print()
    verdicts = [keeps_limits(model, arms) for model, arms in results.items()]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
