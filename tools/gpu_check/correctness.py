"""The stages that compare the cards with the reference: the table of op cases, and whole models."""

import array
import math
import struct
from dataclasses import dataclass, replace

from .models import F16, Llama, Mixtral, Qwen35
from .report import Result, Status, table
from .run import Run, StageError, Word

# The limit for any backend against the reference, on the same slices.
MAX_DIVERGENCE = 0.01


def check(run: Run, name: str, devices: str, *selection: str) -> Result:
    every = 60 if run.is_rehearsal else 1
    try:
        counts = run.piebald(
            "check", "-v", "--json", "--devices", devices, "--every", every, *selection
        ).json()
    except StageError as error:
        return error.result(name)
    summary = (
        f"{counts['passed']} passed, {counts['failed']} failed and {counts['unsupported']} unsupported on "
        f"{devices}; the worst error is {counts['worst_share_of_tolerance']:.2f} of its tolerance"
    )
    return Result(name, Status.PASSED if counts["passed"] else Status.FAILED, summary)


def ops(run: Run) -> list[Result]:
    return [check(run, "ops", "cuda:0")]


def device_lists(run: Run) -> list[str]:
    """Ways to have several devices: one card in two contexts, and then up to three real cards."""
    cards = [card["id"] for card in run.cards[:3]]
    return ["cuda:0,cuda:0"] + ([",".join(cards)] if len(cards) > 1 else [])


def splits(run: Run) -> list[Result]:
    # Only the name of a split case holds " by ". A third context adds the splits in three.
    with run.at_most(run.seconds_left() / len(device_lists(run))):
        results = [check(run, "splits", "cuda:0,cuda:0,cuda:0", "--case", " by ")]
    return results + [check(run, "all cards", devices) for devices in device_lists(run)[1:]]


@dataclass
class Setting:
    devices: str
    # The options that decide the slices, which the reference shares.
    slices: str
    # The options that should change nothing.
    extra: str = ""

    def __str__(self) -> str:
        return f"--devices {self.devices} {self.slices} {self.extra}".strip()


def settings(run: Run) -> list[Setting]:
    found = [Setting("cuda:0", "--quant q4_k"), Setting("cuda:0", "--quant q4_k", "-b 1")]
    if not run.is_rehearsal:
        found += [
            Setting("cuda:0", "--quant q4_k", "-b 1 --no-graphs --no-fusion"),
            Setting("cuda:0", "--quant f16"),
            Setting("cuda:0", "--bits 5", "-b 1"),
            Setting("cuda:0", "--quant q8_0 --cache-type q8_0", "-b 4"),
            Setting("cuda:0", "--quant q8_0 -ctk q8_0 -ctv q4_0"),
        ]
    for devices in device_lists(run):
        count = devices.count(",") + 1
        shares, types = (",".join(items[:count]) for items in (["3", "2", "2"], ["q6_k", "q4_k", "q8_0"]))
        for mode, extra in [("tensor", ""), ("tensor", "-b 1"), ("row", "-b 8"), ("layer", "")]:
            found.append(
                Setting(devices, f"--split-mode {mode} --tensor-split {shares} --slice-types {types}", extra)
            )
    return found


def read_npy(data: bytes, row_len: int) -> list[list[float]]:
    (header,) = struct.unpack_from("<H", data, 8)
    values = array.array("f", data[10 + header :])
    return [values[start : start + row_len].tolist() for start in range(0, len(values), row_len)]


def log_softmax(logits: list[float]) -> list[float]:
    greatest = max(logits)
    total = greatest + math.log(sum(math.exp(logit - greatest) for logit in logits))
    return [logit - total for logit in logits]


def divergence(expected: list[list[float]], got: list[list[float]]) -> float:
    """The mean Kullback-Leibler divergence over the tokens."""
    pairs = (
        zip(log_softmax(left), log_softmax(right), strict=True)
        for left, right in zip(expected, got, strict=False)
    )
    return sum(math.exp(p) * (p - q) for pair in pairs for p, q in pair) / len(expected)


@dataclass
class SmallModel:
    run: Run
    shape: Llama
    tokens: int

    def logits(self, *wanted: Setting) -> list[bytes]:
        run, ids = self.run, ",".join(str(at * 37 % self.shape.vocabulary) for at in range(self.tokens))
        files = [run.folder / f"logits-{at}.npy" for at in range(len(wanted))]
        start: list[Word] = [run.program, "logits", "-m", run.model(self.shape), "--tokens", ids, "--json"]
        commands: list[list[Word]] = [
            [*start, *str(setting).split(), "-o", file] for setting, file in zip(wanted, files, strict=True)
        ]
        for finished in run.execute_together(commands):
            finished.json()
        return [file.read_bytes() for file in files]


def small_llama(run: Run) -> SmallModel:
    if run.is_rehearsal:
        return SmallModel(run, Llama(1, 256, 512, heads=2, kv_heads=2, vocabulary=64, kind=F16), 9)
    return SmallModel(run, Llama(2, 1024, 2048, heads=8, kv_heads=4, vocabulary=1001, kind=F16), 70)


def small_qwen35(run: Run) -> SmallModel:
    if run.is_rehearsal:
        shape = Qwen35(2, 256, 512, heads=2, kv_heads=2, vocabulary=64, kind=F16, key_heads=2, interval=2)
        return SmallModel(run, shape, 5)
    shape = Qwen35(4, 1024, 2048, heads=24, kv_heads=4, vocabulary=1001, kind=F16, key_heads=4, interval=4)
    return SmallModel(run, shape, 70)


def model(run: Run) -> list[Result]:
    return against_reference("model", small_llama(run), settings(run))


def qwen35(run: Run) -> list[Result]:
    wanted = [setting for setting in settings(run) if not {"row", "layer"} & set(setting.slices.split())]
    return against_reference("qwen35", small_qwen35(run), wanted[1::2] if run.is_rehearsal else wanted)


def experts(run: Run) -> list[Result]:
    """A batch of 16 is long enough for experts in main memory to be uploaded."""
    width, neurons = (64, 192) if run.is_rehearsal else (1024, 768)
    shape = Mixtral(
        2, width, neurons, heads=2 if run.is_rehearsal else 8, kv_heads=2, vocabulary=64, kind=F16
    )
    hosts = ["", "-ncmoe 1 --cpu-moe-mode layers", "-ncmoe 1 --cpu-moe-mode shared"]
    wanted = [
        Setting(device_lists(run)[-1], "--split-mode tensor --quant q4_0", f"-b {batch} {host}")
        for batch in [1, 16]
        for host in hosts
    ]
    small = SmallModel(run, shape, 17 if run.is_rehearsal else 33)
    return against_reference("experts", small, wanted[-1:] if run.is_rehearsal else wanted)


def passes(run: Run) -> list[Result]:
    """Speculative decoding needs a token's logits to be the same bits in a pass of any length up to four."""
    splits = [
        setting for setting in settings(run) if "tensor" in setting.slices.split() and not setting.extra
    ]
    rows = []
    for small in [small_llama(run), small_qwen35(run)]:
        for base in [Setting("cuda:0", "--quant q4_k"), *splits][-1 if run.is_rehearsal else 0 :]:
            extras = ["-b 2", "-b 3", "-b 4", "-b 1 --exchange copy"]
            # One at a time, since processes that share a card take turns on it.
            alone, *others = (small.logits(replace(base, extra=extra))[0] for extra in ["-b 1", *extras])
            differing = ", ".join(
                extra for extra, other in zip(extras, others, strict=True) if other != alone
            )
            rows.append((small.shape.architecture, f"`{base}`", differing or "none"))
    alike = sum(row[-1] == "none" for row in rows)
    summary = f"{alike} of {len(rows)} settings give the same bits in passes of 1 to 4 tokens, and by copies"
    details = table(["Model", "Options", "What differs from `-b 1`"], rows)
    return [Result("passes", Status.PASSED if alike == len(rows) else Status.FAILED, summary, details)]


def against_reference(name: str, small: SmallModel, wanted: list[Setting]) -> list[Result]:
    shape = small.shape
    rows, results = [], []
    for setting in wanted:
        reference = Setting(",".join("ref" for _ in setting.devices.split(",")), setting.slices)
        try:
            expected, first, second = small.logits(reference, setting, setting)
        except StageError as error:
            results.append(error.result(f"{name}, {setting}"))
            if error.status == Status.TIMED_OUT:
                break
            continue
        mean = divergence(read_npy(expected, shape.vocabulary), read_npy(first, shape.vocabulary))
        rows.append((setting, mean, first == second))

    agreeing = sum(mean <= MAX_DIVERGENCE and repeats for _, mean, repeats in rows)
    total = len(wanted)
    summary = (
        f"{agreeing} of {total} settings repeat exactly and are within a mean KL of {MAX_DIVERGENCE} of ref"
    )
    details = (
        f"Random weights, {shape.layers} layers of width {shape.width}, {small.tokens} tokens.\n\n"
        + table(
            ["Options", "Mean KL", "Two runs"],
            [
                (f"`{setting}`", f"{mean:.1e}", "identical" if repeats else "DIFFER")
                for setting, mean, repeats in rows
            ],
        )
    )
    return [
        Result(name, Status.PASSED if agreeing == total else Status.FAILED, summary, details),
        *results,
    ]
