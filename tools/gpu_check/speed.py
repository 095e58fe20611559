"""The stages that measure: the card's copy bandwidth and cuBLAS, then our kernels and a model beside them."""

from dataclasses import replace
from typing import Any

from .correctness import device_lists
from .models import Q4_K, Llama
from .report import Result, Status, table
from .run import Run, StageError, Word, probe

# Matrix-vector kernels should reach this share of the copy bandwidth.
AIM = 0.85
EIGHT_BILLION = Llama(32, 4096, 14336, heads=32, kv_heads=8, vocabulary=128256, kind=Q4_K)


def sizes(run: Run) -> tuple[list[str], int]:
    """The matrices, as row length by rows, and the batch of a prefill."""
    return (["256x16"], 129) if run.is_rehearsal else (["4096x4096", "4096x14336", "14336x4096"], 512)


def share(part: float, whole: float | None) -> float | None:
    return part / whole if whole else None


def copy(run: Run) -> list[Result]:
    size = 1 << 20 if run.is_rehearsal else 1 << 30
    run.copy_gbs = run.execute(*probe("copy", size)).json()["gbs"]
    summary = f"{run.figure(run.copy_gbs, '{:.0f} GB/s')}, read and written, in copies of {size >> 20} MiB"
    return [Result("copy", Status.PASSED, summary)]


def cublas(run: Run) -> list[Result]:
    if run.is_rehearsal:
        return [Result("cublas", Status.NOT_RUN, "it needs NVIDIA's own driver")]
    shapes, batch = sizes(run)
    found = run.execute(*probe("cublas", batch, *shapes)).json()
    if found["library"] is None:
        return [Result("cublas", Status.NOT_RUN, "libcublas was not found")]
    run.cublas_tflops = found["tflops"]
    return [Result("cublas", Status.PASSED, f"f16 with f32 sums, from {found['library']}")]


def time_products(run: Run, batches: list[int], *options: str) -> list[tuple[dict[str, Any], ...]]:
    """For each type and matrix, the results of `piebald kernels` at each batch."""
    small = ["--types", "q4_k,f16", "--working-set", "0", "-r", "1"] if run.is_rehearsal else []
    arguments = ["--shapes", ",".join(sizes(run)[0]), "--batches", ",".join(map(str, batches)), *small]
    finished = run.piebald("kernels", "--json", "--device", "cuda:0", *arguments, *options)
    if run.is_rehearsal:
        # Its progress lines hold the simulator's own speed, which must not reach a log either.
        finished.stderr = "".join(line for line in finished.stderr.splitlines(True) if " GB/s " not in line)
    results = finished.json()["results"]
    return list(zip(*(results[start :: len(batches)] for start in range(len(batches))), strict=True))


def prefill(run: Run) -> list[Result]:
    batches = [32, sizes(run)[1]]
    rows = []
    for (few, many), (exact_few, exact_many) in zip(
        time_products(run, batches), time_products(run, batches, "--exact-prefill"), strict=True
    ):
        shape = "{}x{}".format(*many["shape"])
        theirs = run.cublas_tflops.get(shape)
        figures = [
            (few["microseconds"], "{:.1f}"),
            (exact_few["microseconds"], "{:.1f}"),
            (many["tflops"], "{:.0f}"),
            (exact_many["tflops"], "{:.0f}"),
            (theirs, "{:.0f}"),
            (share(many["tflops"], theirs), "{:.0%}"),
        ]
        rows.append([many["type"], shape, *(run.figure(*figure) for figure in figures)])
    heads = ["Type", "Matrix", f"Batch {batches[0]}, µs", "Exact", f"Batch {batches[1]}, TFLOP/s", "Exact"]
    details = table([*heads, "cuBLAS f16", "Of cuBLAS"], rows)
    return [
        Result("prefill", Status.PASSED, f"{len(rows)} matrices, with and without `--exact-prefill`", details)
    ]


def kernels(run: Run) -> list[Result]:
    rows, shares = [], []
    for one, *more in time_products(run, [1, 4, 8, 16]):
        shares.append(share(one["weight_gbs"], run.copy_gbs))
        figures = [(one["microseconds"], "{:.1f}"), (one["weight_gbs"], "{:.0f}"), (shares[-1], "{:.0%}")]
        figures += [(result["microseconds"], "{:.1f}") for result in more]
        rows.append(
            [one["type"], "{}x{}".format(*one["shape"]), *(run.figure(*figure) for figure in figures)]
        )
    heads = ["Type", "Matrix", "Batch 1, µs", "GB/s", "Of copy", "Batch 4, µs", "Batch 8, µs", "Batch 16, µs"]
    details = table(heads, rows)
    summary = f"{len(rows)} matrices ran"
    if not run.is_rehearsal and run.copy_gbs:
        known = [value for value in shares if value is not None]
        summary = (
            f"at batch 1, {min(known):.0%} to {max(known):.0%} of copy bandwidth; "
            f"{sum(value >= AIM for value in known)} of {len(known)} reach the aim of {AIM:.0%}"
        )
    return [Result("kernels", Status.PASSED, summary, details)]


def tokens(run: Run) -> list[Result]:
    shape, lengths = EIGHT_BILLION, ["-p", "512", "-n", "128"]
    if run.is_rehearsal:
        shape = Llama(1, 256, 512, heads=2, kv_heads=2, vocabulary=64, kind=Q4_K)
        lengths = ["-p", "9", "-n", "2", "-r", "1"]
    while shape.layers > 1 and 2 * shape.bytes_per_token() > run.cards[0]["memory_bytes"]:
        shape = replace(shape, layers=shape.layers // 2)
    path = run.model(shape)

    # Two contexts take turns on one card, so only real cards say anything about a split's speed.
    settings = [("cuda:0", "none")]
    settings += [(devices, mode) for devices in device_lists(run)[1:] for mode in ("tensor", "layer", "row")]
    rows, results = [], []
    for devices, mode in settings:
        options: list[Word] = ["--devices", devices, "--split-mode", mode, *lengths]
        try:
            speeds = run.piebald("bench", "--json", "-m", path, *options).json()
        except StageError as error:
            results.append(error.result(f"tokens, {mode} on {devices}"))
            continue
        gbs = speeds["decode_tps"] * shape.bytes_per_token() / 1e9
        figures = [(speeds["prefill_tps"], "{:.0f}"), (speeds["decode_tps"], "{:.1f}")]
        figures.append((share(gbs, run.copy_gbs), "{:.0%}"))
        rows.append([devices, mode, *(run.figure(*figure) for figure in figures)])
    summary = (
        f"random q4_k weights, {shape.layers} layers of width {shape.width}, `bench {' '.join(lengths)}`"
    )
    details = table(["Devices", "Mode", "Prefill, tokens/s", "Decode, tokens/s", "Of cuda:0's copy"], rows)
    return [Result("tokens", Status.FAILED if results else Status.PASSED, summary, details), *results]
