"""The GGUF files that both engines run. Each is made once, and quantised by llama.cpp."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import llama
import numpy as np

SMALL = "SmolLM2-135M"
LARGE = "1.1B"
MIXTURE = "Granite-1B-A400M"
NAMES = [SMALL, LARGE, MIXTURE]
REPOSITORIES = {
    SMALL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    MIXTURE: "ibm-granite/granite-3.1-1b-a400m-instruct",
}


class Models:
    def __init__(self, folder: Path, piebald: Path) -> None:
        self.folder = folder
        self.piebald = piebald
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str, preset: str) -> Path:
        path = self.folder / f"{name}-{preset}.gguf"
        if preset != "F16":
            return made(path, lambda part: llama.quantize(self.get(name, "F16"), part, preset))
        return made(path, write_large if name == LARGE else partial(self.convert, REPOSITORIES[name]))

    def prepare(self, wanted: list[tuple[str, str]]) -> None:
        for name, preset in wanted:
            self.get(name, preset)
        # Each takes over 2 GB, and only the quantiser reads it.
        for name in (LARGE, MIXTURE):
            (self.folder / f"{name}-F16.gguf").unlink(missing_ok=True)

    def convert(self, repository: str, path: Path) -> None:
        options = ["-m", repository, "--quant", "f16", "--output-type", "f16"]
        subprocess.run([self.piebald, "quantize", *options, "-o", path], check=True, stdout=sys.stderr)


def made(path: Path, make: Callable[[Path], None]) -> Path:
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        part = path.with_suffix(".part.gguf")
        make(part)
        part.replace(path)
    return path


def write_large(path: Path) -> None:
    """A llama of 1.1 billion random weights, without a tokenizer."""
    layers, width, hidden, heads, kv_heads, vocabulary = 16, 2048, 8192, 32, 8, 32000
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    # Every matrix is a window of one pool, which keeps this quick and small.
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal((vocabulary + 1) * width, np.float32)).astype(np.float16)

    def matrix(name: str, rows: int, columns: int) -> None:
        start = random.integers(len(pool) - rows * columns)
        writer.add_tensor(
            f"{name}.weight",
            pool[start : start + rows * columns].reshape(rows, columns),
        )

    def norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    matrix("token_embd", vocabulary, width)
    for layer in range(layers):
        norm(f"blk.{layer}.attn_norm")
        for name, rows in {
            "q": width,
            "k": width // heads * kv_heads,
            "v": width // heads * kv_heads,
        }.items():
            matrix(f"blk.{layer}.attn_{name}", rows, width)
        matrix(f"blk.{layer}.attn_output", width, width)
        norm(f"blk.{layer}.ffn_norm")
        matrix(f"blk.{layer}.ffn_gate", hidden, width)
        matrix(f"blk.{layer}.ffn_up", hidden, width)
        matrix(f"blk.{layer}.ffn_down", width, hidden)
    norm("output_norm")
    matrix("output", vocabulary, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bytes_per_token(path: Path) -> int:
    """The weights that decoding reads. Of the experts it reads only the chosen ones, and the embeddings only if they
    are the output head too."""
    reader = gguf.GGUFReader(path)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    keys = {key.partition(".")[2]: field for key, field in reader.fields.items()}
    experts = sum(size for name, size in sizes.items() if "_exps." in name)
    used = keys["expert_used_count"].contents() / keys["expert_count"].contents() if experts else 0
    return sum(sizes.values()) - int(experts * (1 - used))
