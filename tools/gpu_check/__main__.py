"""Checks piebald on this machine's GPUs, measures it, and writes one report."""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from . import attention, bundle, correctness, decoding, sanitizer, speed
from .report import Report, Result, Status
from .run import Run, StageError

Stage = Callable[[Run], list[Result]]

# Each has a share of the time. The first also waits for the driver to compile the kernels from PTX.
STAGES: dict[str, tuple[int, Stage]] = {
    "ops": (18, correctness.ops),
    "splits": (10, correctness.splits),
    "exchange": (3, decoding.exchange),
    "model": (8, correctness.model),
    "qwen35": (7, correctness.qwen35),
    "experts": (5, correctness.experts),
    "passes": (6, correctness.passes),
    "compute-sanitizer": (18, sanitizer.all_tools),
    "copy": (2, speed.copy),
    "cublas": (3, speed.cublas),
    "kernels": (5, speed.kernels),
    "prefill": (5, speed.prefill),
    "decoding": (9, decoding.decoding),
    "attention": (5, attention.attention),
    "tokens": (8, speed.tokens),
}
# This leaves ten of the eight minutes' seconds for stopping processes and removing files.
SECONDS = 470


def stage_names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in STAGES:
            raise argparse.ArgumentTypeError(f"unknown stage {name!r}; the stages are {', '.join(STAGES)}")
    return [name for name in STAGES if name in names]


def seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 86400")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--pack", metavar="DIR", type=Path, help="prepare DIR for a machine with no Rust and no network")
    add("--report", metavar="FILE", type=Path, default="gpu-check.md", help="default: %(default)s")
    add("--only", metavar="STAGE,...", type=stage_names, default=list(STAGES), help=", ".join(STAGES))
    add("--seconds", type=seconds, default=SECONDS, help="the time that the stages share (%(default)s)")
    add("--piebald", metavar="PROGRAM", type=Path, help="use this program, and build nothing")
    add("--sanitizer", metavar="PROGRAM", help="use this compute-sanitizer, or `none`")
    return parser.parse_args()


def find_cards(run: Run) -> None:
    devices = run.piebald("devices", "--json").json()
    run.cards = [device for device in devices["devices"] if device["id"].startswith("cuda:")]
    if not run.cards:
        raise StageError(f"there is no GPU to check: {devices.get('cuda_error') or 'the driver lists none'}")


def run_stage(run: Run, name: str) -> list[Result]:
    try:
        return STAGES[name][1](run)
    except StageError as error:
        return [error.result(name)]
    except (OSError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        return [Result(name, Status.FAILED, repr(error))]


def check(arguments: argparse.Namespace, program: Path, folder: Path) -> bool:
    start = time.monotonic()
    run = Run(program, folder, arguments.sanitizer, deadline=start + arguments.seconds)
    with run.at_most(60):
        find_cards(run)
    report = Report(arguments.report, run.describe(bundle.version()), arguments.only)
    left = list(arguments.only)
    for name in arguments.only:
        # A stage gets its share of the time that is left, so one that hangs costs the rest nothing.
        share = STAGES[name][0] / sum(STAGES[other][0] for other in left)
        left.remove(name)
        began, limit = time.monotonic(), run.seconds_left() * share
        print(f"gpu-check: {name}, for at most {limit:.0f} s", file=sys.stderr, flush=True)
        with run.at_most(limit):
            report.add(name, run_stage(run, name), time.monotonic() - began)
    print(report.text(with_logs=False))
    print(f"gpu-check: wrote {arguments.report} after {time.monotonic() - start:.0f} s", file=sys.stderr)
    return report.is_clean()


def main() -> int:
    arguments = parse_arguments()
    # Unwinding stops the running stage's processes and removes the models.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
            program = bundle.program(arguments.piebald, Path(folder))
            if arguments.pack:
                bundle.pack(arguments.pack, program, arguments.sanitizer)
                return 0
            return 0 if check(arguments, program, Path(folder)) else 1
    except StageError as error:
        print(f"{error.log}gpu-check: error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"gpu-check: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1


if __name__ == "__main__":
    sys.exit(main())
