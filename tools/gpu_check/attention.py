"""The stage that measures attention at a long context, as the time that the context adds to a pass."""

from .decoding import LARGE, TINY
from .report import Result, Status, table
from .run import Run
from .speed import share

# The bytes of each type of cache, over those of f16.
CACHES = {"f16": 1.0, "q8_0": 34 / 64, "q4_0": 18 / 64}


def attention(run: Run) -> list[Result]:
    shape, depth, prompt, steps = (TINY, 4, 2, 1) if run.is_rehearsal else (LARGE, 32768, 512, 64)

    def seconds(cache: str, keys: int) -> tuple[float, float]:
        """Those of a prompt, and of one decoded token."""
        options = f"--devices cuda:0 --cache-type {cache} -p {prompt} -n {steps} -d {keys} -r 1"
        speeds = run.piebald("bench", "--json", "-m", run.model(shape), *options.split()).json()
        return prompt / speeds["prefill_tps"], 1 / speeds["decode_tps"]

    rows = []
    for cache in ["q8_0"] if run.is_rehearsal else CACHES:
        prefill, decode = (
            full - empty for empty, full in zip(seconds(cache, 0), seconds(cache, depth), strict=True)
        )
        f16_bytes = depth * shape.cache_bytes_per_key()
        # Each two bytes of an f16 cache meet each query of their group in one multiply-add.
        tflops = share(f16_bytes * prompt * shape.heads / shape.kv_heads / 1e12, prefill)
        gbs = share(f16_bytes * CACHES[cache] / 1e9, decode)
        figures = [(1e3 * prefill, "{:.1f}"), (tflops, "{:.1f}"), (1e3 * decode, "{:.2f}"), (gbs, "{:.0f}")]
        figures.append((share(gbs or 0, run.copy_gbs), "{:.0%}"))
        rows.append([cache, *(run.figure(*figure) for figure in figures)])
    heads = ["Cache", f"Pass of {prompt}, ms", "TFLOP/s", "Decoded token, ms", "GB/s", "Of copy"]
    summary = f"what {depth} keys add to a qwen35 of {shape.layers} layers on cuda:0"
    return [Result("attention", Status.PASSED, summary, table(heads, rows))]
