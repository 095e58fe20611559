"""Writes llama, Mixtral and qwen35 models with random weights as GGUF, quickly and with no packages."""

import math
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

F32, F16, Q4_K = 0, 1, 12
# By ggml's number for a type: the values in a block, and its bytes.
BLOCKS = {F32: (1, 4), F16: (1, 2), Q4_K: (256, 144)}
UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9
ALIGNMENT = 32
# The blocks that are made up for a tensor and then repeated. It is prime, so that rows differ.
DISTINCT_BLOCKS = 1021


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: int
    columns: int
    rows: int
    # The deviation of its products with a vector of variance 1. In f32, the mean of its values.
    gain: float = 1
    suffix: str = ".weight"
    experts: int = 1

    def size(self) -> int:
        values, size = BLOCKS[self.kind]
        return self.columns * self.rows * self.experts // values * size

    def block(self, source: random.Random) -> bytes:
        deviation = self.gain / math.sqrt(self.columns)
        if self.kind == F32:
            return struct.pack("<f", self.gain * source.gauss(1, 0.1))
        if self.kind == F16:
            return struct.pack("<e", source.gauss(0, deviation))
        # A value is d * scale * code - dmin * minimum. With random bits and dmin = 7.5 d, its mean is 0 and
        # its deviation 258 d.
        d = deviation / 258
        return struct.pack("<ee", d, 7.5 * d) + source.randbytes(140)

    def contents(self, source: random.Random) -> Iterator[bytes]:
        distinct = DISTINCT_BLOCKS if self.kind == Q4_K else 16381
        pattern = b"".join(self.block(source) for _ in range(min(distinct, self.columns * self.rows)))
        run = pattern * 16
        for start in range(0, self.size(), len(run)):
            yield run[: self.size() - start]


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int
    kind: int

    architecture: ClassVar[str] = "llama"
    second_norm: ClassVar[str] = "ffn_norm"

    def blocks(self) -> int:
        return self.layers

    def mixer(self, layer: int) -> Iterator[Tensor]:
        """What a layer has besides its norms and its feed-forward block."""
        width, kv_width = self.width, self.width // self.heads * self.kv_heads
        for name, rows in [("q", width), ("k", kv_width), ("v", kv_width), ("output", width)]:
            yield Tensor(f"blk.{layer}.attn_{name}", self.kind, width, rows)

    def neurons(self, layer: int) -> Iterator[Tensor]:
        """A layer's feed-forward block."""
        yield Tensor(f"blk.{layer}.ffn_gate", self.kind, self.width, self.feed_forward)
        yield Tensor(f"blk.{layer}.ffn_up", self.kind, self.width, self.feed_forward)
        yield Tensor(f"blk.{layer}.ffn_down", self.kind, self.feed_forward, self.width)

    def tensors(self) -> Iterator[Tensor]:
        width = self.width
        yield Tensor("token_embd", self.kind, width, self.vocabulary, math.sqrt(width))
        yield Tensor("output_norm", F32, width, 1)
        # Logits that are spread about as widely as a trained model's make a divergence mean as much.
        yield Tensor("output", self.kind, width, self.vocabulary, 2.5)
        for layer in range(self.blocks()):
            yield from (
                Tensor(f"blk.{layer}.{name}", F32, width, 1) for name in ("attn_norm", self.second_norm)
            )
            yield from self.mixer(layer)
            yield from self.neurons(layer)

    def bytes_per_token(self) -> int:
        return sum(tensor.size() for tensor in self.tensors() if tensor.name != "token_embd")

    def settings(self) -> dict[str, bytes]:
        """Each key of the architecture, with its type and value."""
        return {
            "context_length": count(1 << 18),
            "embedding_length": count(self.width),
            "block_count": count(self.blocks()),
            "feed_forward_length": count(self.feed_forward),
            "attention.head_count": count(self.heads),
            "attention.head_count_kv": count(self.kv_heads),
            "attention.layer_norm_rms_epsilon": struct.pack("<If", FLOAT32, 1e-5),
        }

    def header(self) -> bytes:
        entries = [text(f"{self.architecture}.{key}") + value for key, value in self.settings().items()]
        entries.append(text("general.architecture") + struct.pack("<I", STRING) + text(self.architecture))
        descriptions, offset = [], 0
        for tensor in self.tensors():
            shape = [tensor.columns] if tensor.rows == 1 else [tensor.columns, tensor.rows]
            shape += [tensor.experts] if tensor.experts > 1 else []
            fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, tensor.kind, offset)
            descriptions.append(text(tensor.name + tensor.suffix) + fields)
            offset += tensor.size() + -tensor.size() % ALIGNMENT
        return b"".join(
            [b"GGUF", struct.pack("<IQQ", 3, len(descriptions), len(entries)), *entries, *descriptions]
        )

    def write(self, path: Path) -> Path:
        source = random.Random(1)
        with path.open("wb") as file:
            file.write(self.header())
            for tensor in self.tensors():
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.writelines(tensor.contents(source))
        return path


@dataclass(frozen=True)
class Mixtral(Llama):
    """Every token chooses all the experts, so that no rounding can change its route."""

    experts: ClassVar[int] = 4

    def neurons(self, layer: int) -> Iterator[Tensor]:
        yield Tensor(f"blk.{layer}.ffn_gate_inp", F16, self.width, self.experts)
        for dense in super().neurons(layer):
            yield replace(dense, name=f"{dense.name}_exps", experts=self.experts)

    def settings(self) -> dict[str, bytes]:
        return super().settings() | dict.fromkeys(["expert_count", "expert_used_count"], count(self.experts))


@dataclass(frozen=True)
class Qwen35(Llama):
    """Gated delta nets, with gated attention in every `interval`th layer. The heads have the 27B's sizes."""

    key_heads: int
    interval: int
    has_mtp_block: bool = False

    architecture = "qwen35"
    second_norm = "post_attention_norm"
    head_size: ClassVar[int] = 256
    delta_head_size: ClassVar[int] = 128
    values_per_key: ClassVar[int] = 3
    taps: ClassVar[int] = 4

    def blocks(self) -> int:
        return self.layers + self.has_mtp_block

    def mixer(self, layer: int) -> Iterator[Tensor]:
        prefix, width, value_heads = f"blk.{layer}", self.width, self.values_per_key * self.key_heads
        if layer == self.layers:
            yield Tensor(f"{prefix}.nextn.eh_proj", self.kind, 2 * width, width)
            yield from (Tensor(f"{prefix}.nextn.{name}norm", F32, width, 1) for name in "eh")
        if layer == self.layers or (layer + 1) % self.interval == 0:
            inner, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
            inputs = [("attn_q", 2 * inner), ("attn_k", kv_width), ("attn_v", kv_width)]
            yield from (Tensor(f"{prefix}.attn_{name}_norm", F32, self.head_size, 1) for name in "qk")
            yield Tensor(f"{prefix}.attn_output", self.kind, inner, width)
        else:
            inner = value_heads * self.delta_head_size
            channels = inner + 2 * self.key_heads * self.delta_head_size
            inputs = [("attn_qkv", channels), ("attn_gate", inner)]
            inputs += [("ssm_alpha", value_heads), ("ssm_beta", value_heads)]
            yield Tensor(f"{prefix}.ssm_conv1d", F32, self.taps, channels, 0.5)
            yield Tensor(f"{prefix}.ssm_dt", F32, value_heads, 1, 0.1, ".bias")
            yield Tensor(f"{prefix}.ssm_a", F32, value_heads, 1, -0.2, "")
            yield Tensor(f"{prefix}.ssm_norm", F32, self.delta_head_size, 1)
            yield Tensor(f"{prefix}.ssm_out", self.kind, inner, width)
        yield from (Tensor(f"{prefix}.{name}", self.kind, width, rows) for name, rows in inputs)

    def settings(self) -> dict[str, bytes]:
        value_heads = self.values_per_key * self.key_heads
        return super().settings() | {
            "attention.key_length": count(self.head_size),
            "rope.dimension_count": count(64),
            "rope.dimension_sections": struct.pack("<IIQ4I", ARRAY, UINT32, 4, 11, 11, 10, 0),
            "nextn_predict_layers": count(self.has_mtp_block),
            "full_attention_interval": count(self.interval),
            "ssm.conv_kernel": count(self.taps),
            "ssm.state_size": count(self.delta_head_size),
            "ssm.group_count": count(self.key_heads),
            "ssm.time_step_rank": count(value_heads),
            "ssm.inner_size": count(value_heads * self.delta_head_size),
        }

    def cache_bytes_per_key(self) -> int:
        """Keys and values in f16."""
        return self.layers // self.interval * 2 * self.kv_heads * self.head_size * 2


def count(value: int) -> bytes:
    return struct.pack("<II", UINT32, value)


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()
