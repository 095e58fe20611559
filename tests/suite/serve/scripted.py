"""Models that write what a test wants, in tokens of any length.

Each is a GPT-2 whose position embeddings alone decide the next token. The scripts lie end to end along the positions, so
the length of a prompt picks one.
"""

import re

import gguf
import numpy as np
from harness import FOLDER, IS_SIMULATED, Server, user

WIDTH, END = 64, b"<|im_end|>"
# The bytes of a token. With 1, a mark is one control token, and a chunk ends after every other byte.
SIZES = [3] if IS_SIMULATED else [1, 3, 7, 1000]
MARK = rb"(</?think>|</?tool_call>|<\|\w+\|>|\[/?[A-Z_]{4,}\])"


def pieces(script, size):
    text = script.encode()
    if size > 1:
        return [text[at : at + size] for at in range(0, len(text), size)]
    parts = enumerate(re.split(MARK, text))
    return [piece for at, part in parts for piece in ([part] if at % 2 else [bytes([byte]) for byte in part])]


def spell(piece):
    """Byte-level BPE has a printable character for each byte."""
    others = [byte for byte in range(256) if not (32 < byte < 127 or (byte > 160 and byte != 173))]
    return "".join(chr(256 + others.index(byte) if byte in others else byte) for byte in piece)


def write(path, signs, scripts, **sampling):
    """Gives the prompt's length for each script and size. The empty script only ever ends.

    `signs` are the words by which the template is known for a family's.
    """
    written, starts = [END] * 16, {}
    for script in scripts:
        for size in SIZES:
            starts[script, size] = len(written)
            written += [*pieces(script, size), END]
    starts |= {("", size): len(written) + 16 for size in SIZES}
    written += [END] * 512
    vocabulary = list(
        dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"..", b"<|call|>", b"<|return|>", *written])
    )

    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_context_length(len(written))
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spell(piece) for piece in vocabulary])
    writer.add_token_types([3 if re.fullmatch(MARK, piece) else 1 for piece in vocabulary])
    writer.add_token_merges([". ."])
    writer.add_eos_token_id(vocabulary.index(END))
    writer.add_chat_template("{# " + signs + " #}{{ messages[-1].content }}{{ opening | default('') }}")
    for key, value in sampling.items():
        writer.add_float32(f"general.sampling.{key}", value)

    random = np.random.default_rng(0)
    codes = random.permuted(np.tile(np.float32([1, -1]), (len(vocabulary), WIDTH // 2)), axis=1)
    writer.add_tensor("output.weight", codes / 2)
    writer.add_tensor(
        "position_embd.weight", codes[[vocabulary.index(piece) for piece in [*written[1:], END]]]
    )
    matrices = {"attn_qkv": 3 * WIDTH, "attn_output": WIDTH, "ffn_up": WIDTH, "ffn_down": WIDTH}
    for name, rows in {
        "token_embd": len(vocabulary),
        **{f"blk.0.{k}": v for k, v in matrices.items()},
    }.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal((rows, WIDTH), np.float32) / 100)
        if name != "token_embd":
            writer.add_tensor(f"{name}.bias", np.zeros(rows, np.float32))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return starts


class Scripted(Server):
    def __init__(self, signs, scripts, **sampling):
        self.starts = write(FOLDER / "scripted.gguf", signs, scripts, **sampling)
        super().__init__(FOLDER / "scripted.gguf", "--spec-draft-n-max 3")

    def cue(self, script, size=SIZES[0], opening=""):
        """The messages that the model answers with `script`, if its template adds `opening` after them."""
        return user("x" * (self.starts[script, size] - len(opening)))

    def perform(self, script, opening="", **fields):
        """What comes of a script, which must be the same wherever its tokens end."""
        fields["extra_body"] = {"chat_template_kwargs": {"opening": opening}}
        answers = [self.answer(self.cue(script, size, opening), **fields) for size in SIZES]
        assert all(answer == answers[0] for answer in answers), answers
        return answers[0]
