"""What the clock charges for instructions and tensor-core products, and what it counts of the link."""

import tempfile
from functools import partial
from pathlib import Path

from cuda import Cuda
from harness import PAIR, RIGS, THREE, Case, Run

ROUNDS = 1000
ADD = "add.s32 %r0, %r0, %r1;"
SUMS = "{%r0,%r1,%r2,%r3}"
WIDE = f"{SUMS}, {{%r4,%r5,%r6,%r7}}, {{%r8,%r9}}, {SUMS};"
INT8 = f"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {WIDE}"
F16 = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {WIDE}"
E4M3 = f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {WIDE}"
SMALL_INT8 = "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r0,%r1}, {%r4}, {%r8}, {%r0,%r1};"


def loop(cuda: Cuda, body: str, target: int) -> int:
    """A kernel that repeats `body` and three other instructions."""
    zeros = "".join(f"mov.b32 %r{index}, 0;" for index in range(11))
    ptx = f""".version 8.8 .target sm_{target} .address_size 64
        .visible .entry run() {{ .reg .b32 %r<11>; .reg .pred %more; {zeros}
        again: {body} add.s32 %r10, %r10, 1; setp.lt.s32 %more, %r10, {ROUNDS}; @%more bra again; }}"""
    return cuda.kernel(ptx, "run")


def timed(device: int, target: int, body: str, blocks: int, cuda: Cuda) -> float:
    """The microseconds of a launch, less the host's 5 and the 1 by which its delay is longer than in a graph."""
    cuda.context(device)
    kernel, start = loop(cuda, body, target), cuda.record(0)
    cuda.launch(kernel, blocks, 32)
    return cuda.microseconds(start, cuda.record(0)) - 6


class Arithmetic(Case):
    def takes(self, run: Run, cycles: float, mhz: float) -> None:
        """`cycles` are those of a round."""
        self.assertAlmostEqual(run.value / (ROUNDS * cycles / mhz), 1, 2)

    def test_a_multiprocessor_issues_two_instructions_a_cycle_and_movs_are_free(self) -> None:
        for body in (5 * ADD, 5 * (ADD + "mov.b32 %r1, %r0;")):
            for plain in (0, 1):
                self.takes(self.clean(partial(timed, 1, 86, body, 1), plain=plain), 8 / 2, 1700)

    def test_a_grid_takes_whole_waves(self) -> None:
        for blocks, waves in ((28, 1), (29, 2), (56, 2)):
            self.takes(self.clean(partial(timed, 1, 86, 5 * ADD, blocks)), waves * 8 / 2, 1700)

    def test_products_by_kind(self) -> None:
        for device, target, mhz, body, kind, products, per_cycle in (
            (0, 75, 1550, 4 * SMALL_INT8, "int8", 4096, 1024),
            (1, 86, 1700, INT8, "int8", 4096, 1024),
            (1, 86, 1700, F16, "f16", 2048, 256),
            (2, 89, 2500, E4M3, "fp8", 4096, 512),
        ):
            with self.subTest(kind, target=target):
                run = self.clean(partial(timed, device, target, body, 1), THREE)
                self.takes(run, products / (0.7 * per_cycle), mhz)
                counted = run.stats["devices"][device]["by_kernel"]["run"]["tensor_products"]
                self.assertEqual({key: n for key, n in counted.items() if n}, {kind: ROUNDS * products})

    def test_a_rig_gives_other_rates(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            rig = Path(file.name)
            # On 28 multiprocessors, these are 500 and 125 products a cycle.
            keys = "clock_mhz = 1000\nint8_tops = 28\nf16_tflops = 7"
            rig.write_text((RIGS / f"{PAIR}.toml").read_text() + keys)
            for body, cycles in ((5 * ADD, 8 / 2), (INT8, 4096 / 350), (F16, 2048 / 87.5)):
                self.takes(self.clean(partial(timed, 1, 86, body, 1), rig), cycles, 1000)

    def test_a_copy_is_hidden_while_a_kernel_runs_beside_it(self) -> None:
        def scenario(is_beside: bool, cuda: Cuda) -> None:
            cuda.context(1)
            kernel, stream, size = loop(cuda, 99 * ADD, 86), cuda.stream(), 800_000
            device, host = cuda.alloc(size), cuda.pinned(size // 4)
            cuda.call("cuMemcpyHtoDAsync_v2", device, host.ctypes.data, size, stream)
            cuda.launch(kernel, 1, 32, stream=cuda.stream() if is_beside else stream)
            cuda.sync()

        for is_beside in (False, True):
            card = self.clean(partial(scenario, is_beside)).stats["devices"][1]
            # The kernel's 102,000 instructions take 30 µs, of which its delay covers one.
            expected = {"busy_seconds": 29, "link_seconds": 100, "link_hidden_seconds": 29 * is_beside}
            self.assertEqual({key: round(card[key] * 1e6) for key in expected}, expected)
