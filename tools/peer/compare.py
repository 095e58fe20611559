"""Runs piebald and llama.cpp in turn on the same files, on the CPU, and prints how they compare."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import llama
import numpy as np
from llama import Logits
from models import LARGE, NAMES, SMALL, Models, bytes_per_token
from numpy.typing import NDArray

PRESETS = ["Q8_0", "Q4_K_M"]
PROMPT, STEPS, DEPTH, DEEP_STEPS = 256, 64, 2048, 16
PASSAGES, PASSAGE_LEN = ["execmodel", "exceptions", "calls", "import"], 256


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def compared(ours: float, peers: float) -> list[str]:
    return [f"{ours:.1f}", f"{peers:.1f}", f"{ours / peers:.2f}×"]


def log_probabilities(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def anonymous_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("RssAnon:"))


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.piebald: Path = arguments.piebald
        self.threads: int = arguments.threads
        self.rounds: int = arguments.rounds
        self.models = Models(arguments.cache / "models", self.piebald)
        self.files = [(name, preset) for name in arguments.model or NAMES for preset in PRESETS]
        self.models.prepare([*self.files, (LARGE, "Q8_0")])

    def command(self, verb: str, path: Path, *options: object) -> list[str]:
        return [
            str(word)
            for word in (
                self.piebald,
                verb,
                "-m",
                path,
                "--devices",
                "cpu",
                "-t",
                self.threads,
                *options,
            )
        ]

    def run(
        self,
        verb: str,
        path: Path,
        *options: object,
        watch: Callable[[int], None] | None = None,
    ) -> str:
        """Returns piebald's output. `watch` is called with its process id, 50 times a second."""
        with (
            tempfile.TemporaryFile("w+") as out,
            tempfile.TemporaryFile("w+") as errors,
        ):
            process = subprocess.Popen(self.command(verb, path, *options), stdout=out, stderr=errors)
            while watch and process.poll() is None:
                watch(process.pid)
                time.sleep(0.02)
            failed = process.wait()
            out.seek(0)
            errors.seek(0)
            if failed:
                raise SystemExit(f"piebald {verb} failed on {path}:\n{errors.read()}")
            return out.read()

    def bandwidth(self) -> float:
        with tempfile.TemporaryDirectory() as folder:
            program, source = (
                Path(folder, "bandwidth"),
                Path(__file__).with_name("bandwidth.c"),
            )
            compiler = os.environ.get("CC", "cc")
            subprocess.run(
                [compiler, "-O2", "-march=native", "-pthread", "-o", program, source],
                check=True,
            )
            return float(
                subprocess.check_output([program, self.models.get(LARGE, "Q8_0"), str(self.threads)])
            )

    def speed(self) -> None:
        bandwidth = self.bandwidth()
        table(
            f"Tokens/s for a prompt of {PROMPT} and {STEPS} more, median of {self.rounds} alternating rounds."
            f" Memory reads at {bandwidth:.1f} GB/s.",
            *(
                "Model",
                "Prefill",
                "Peer",
                "Ratio",
                "Decode",
                "Peer",
                "Ratio",
                "Share of bandwidth",
                "Peer",
            ),
        )
        for name, preset in self.files:
            path, rounds = self.models.get(name, preset), []
            with llama.load(path, PROMPT + STEPS, self.threads) as peer:
                peer.feed(peer.made_up_tokens(32))
                peer.decode_speed(2)
                for _ in range(self.rounds):
                    ours = json.loads(self.run("bench", path, "-p", PROMPT, "-n", STEPS, "-r", 1, "--json"))
                    peer.clear()
                    prefill = PROMPT / peer.feed(peer.made_up_tokens(PROMPT))
                    rounds.append(
                        [
                            ours["prefill_tps"],
                            prefill,
                            ours["decode_tps"],
                            peer.decode_speed(STEPS),
                        ]
                    )
            speeds = [median(column) for column in zip(*rounds, strict=True)]
            share = bytes_per_token(path) / bandwidth / 1e9
            shares = [f"{speed * share:.0%}" for speed in speeds[2:]]
            row(
                f"{name} {preset}",
                *compared(*speeds[:2]),
                *compared(*speeds[2:]),
                *shares,
            )

    def depth(self) -> None:
        title = f"Decoding after {DEPTH} tokens, in tokens/s, median of {self.rounds} runs of {DEEP_STEPS}."
        table(title, "Model", "Decode", "Peer", "Ratio")
        for name, preset in self.files:
            path = self.models.get(name, preset)
            with llama.load(path, DEPTH + self.rounds * DEEP_STEPS + 2, self.threads) as peer:
                # The peer fills its cache first, so that the two timings are seconds apart.
                peer.feed(peer.made_up_tokens(DEPTH))
                options = (
                    "-d",
                    DEPTH,
                    "-p",
                    0,
                    "-n",
                    DEEP_STEPS,
                    "-r",
                    self.rounds,
                    "--json",
                )
                ours = json.loads(self.run("bench", path, *options))["decode_tps"]
                peer.decode_speed(2)
                peers = median(peer.decode_speed(DEEP_STEPS) for _ in range(self.rounds))
            row(f"{name} {preset}", *compared(ours, peers))

    def logits(self, path: Path, tokens: list[int]) -> Logits:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "logits.npy")
            self.run("logits", path, "--tokens", ",".join(map(str, tokens)), "-o", out)
            return np.asarray(np.load(out), np.float32)

    def accuracy(self) -> None:
        title = f"Mean KL divergence from the peer's f16 model, over {len(PASSAGES) * PASSAGE_LEN} tokens."
        table(title, "Model", "KL", "Peer", "Ratio")
        with llama.load(self.models.get(SMALL, "F16"), PASSAGE_LEN, self.threads) as peer:
            # Python's own reference manual is English that is always at hand.
            passages = [peer.tokenize(topics[name])[:PASSAGE_LEN] for name in PASSAGES]
            bases = [log_probabilities(peer.logits(tokens)) for tokens in passages]

        def divergence(logits: list[Logits]) -> float:
            pairs = zip(bases, map(log_probabilities, logits), strict=True)
            return float(np.mean([(np.exp(base) * (base - other)).sum(axis=1) for base, other in pairs]))

        for preset in PRESETS:
            path = self.models.get(SMALL, preset)
            ours = divergence([self.logits(path, tokens) for tokens in passages])
            with llama.load(path, PASSAGE_LEN, self.threads) as peer:
                peers = divergence([peer.logits(tokens) for tokens in passages])
            row(
                f"{SMALL} {preset}",
                f"{ours:.5f}",
                f"{peers:.5f}",
                f"{ours / peers:.2f}×",
            )

    def memory(self) -> None:
        table(
            "piebald alone, with the context full.",
            "Model",
            "Context",
            "Prefill",
            "Decode",
            "Peak anonymous MB",
        )
        for name, context in [(LARGE, 512), (SMALL, 512), (SMALL, 5120)]:
            samples = [0.0]
            options = ("-c", context, "-p", context - 8, "-n", 8, "-r", 1, "--json")

            def sample(pid: int, samples: list[float] = samples) -> None:
                samples.append(anonymous_mb(pid))

            ours = json.loads(self.run("bench", self.models.get(name, "Q8_0"), *options, watch=sample))
            speeds = [f"{ours[phase]:.1f}" for phase in ("prefill_tps", "decode_tps")]
            row(f"{name} Q8_0", context, *speeds, f"{max(samples):.0f}")


PARTS = {
    part.__name__: part
    for part in (
        Comparison.speed,
        Comparison.depth,
        Comparison.accuracy,
        Comparison.memory,
    )
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(PARTS)}; the default is all",
    )
    parser.add_argument(
        "-t",
        "--threads",
        type=positive,
        default=2,
        help="for each engine; the default is 2",
    )
    parser.add_argument("-r", "--rounds", type=positive, default=3, help="timed runs; the default is 3")
    parser.add_argument(
        "-m",
        "--model",
        action="append",
        choices=NAMES,
        help="time only this one",
    )
    parser.add_argument("--piebald", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"unknown part {part!r}; the parts are {', '.join(PARTS)}")

    comparison = Comparison(arguments)
    print(f"piebald against {llama.version()}, on {arguments.threads} threads.")
    if (load := os.getloadavg()[0]) > 1:
        print(
            f"warning: the load average is {load:.1f}; other work would skew the timings",
            file=sys.stderr,
        )
    for part in arguments.parts or PARTS:
        PARTS[part](comparison)


if __name__ == "__main__":
    main()
