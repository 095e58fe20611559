#!/usr/bin/env python3
"""Reports each CUDA kernel's registers, spills, load widths and main-loop cost, from ptxas and cuobjdump.

It assembles the PTX that the last release build embedded, as a driver would for each card. With --check it
fails if a kernel spills, if a main loop is over its budget, or if a prefill kernel has no tensor-core
instruction. The figures are counts of machine instructions, not timings.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGETS = [75, 86, 89, 90, 120]
DECODE_FAMILIES = ("matvec_int8", "matvec_float", "matvec_experts")
# Main-loop instructions per weight on sm_86, by kernel and format.
ONE_VECTOR = {"q4_0": 1.0, "q8_0": 0.8, "q4_k": 1.2, "q5_k": 1.8, "q6_k": 1.4}
BUDGETS = {
    "matvec_int8_1": ONE_VECTOR,
    "matvec_experts": ONE_VECTOR,
    "matvec_int8_4": {"q4_k": 3.0, "q5_k": 3.6, "q6_k": 3.4},
}
# Main-loop instructions for each 4,096 multiply-adds, on these targets.
PRODUCT_BUDGETS = {"matmul_fast_q4_k": 9.0, "matmul_fast_q5_k": 9.0, "matmul_fast_q6_k": 10.2}
PRODUCT_TARGETS = (86, 120)
TENSOR_KERNELS = re.compile(r"matmul_(?!plain).*|attention_(?!plain).*\d+|delta_scan")
# The weights behind each of a loop's 16-byte streaming loads.
WEIGHTS_PER_LOAD = {
    "f32": 4,
    "f16": 8,
    "bf16": 8,
    "fp8": 16,
    "q8_0": 16,
    "q6_k": 64 / 3,
    "q2_k": 64,
    "q3_k": 64,
    **dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"], 64),
}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)([^;]*);")
# What name_loop in kernels/matvec.cuh leaves in the PTX.
LOOP_TYPE = re.compile(r"// loop of type (\d+)")


@dataclass
class Instruction:
    address: int
    opcode: str
    operands: str
    # The type of weights, if it is in a main loop of a decode kernel.
    loop_name: str | None = None

    def streams_weights(self) -> bool:
        return self.opcode.startswith("LDG.E.EF.128")


def load_widths(code: list[Instruction]) -> str:
    """How many global loads it has of each size in bytes."""
    bits = [
        re.search(r"\.[US]?(8|16|64|128)\b", i.opcode)
        for i in code
        if re.match(r"LDG?(\.|$)|LDGSTS", i.opcode)
    ]
    widths = Counter(int(found[1]) // 8 if found else 4 for found in bits)
    return " ".join(f"{count}×{width}" for width, count in sorted(widths.items(), reverse=True))


@dataclass
class Loop:
    name: str
    code: list[Instruction]

    def streams(self) -> int:
        return sum(i.streams_weights() for i in self.code)

    def per_weight(self) -> float:
        """A weight counts once, however many vectors it meets."""
        return len(self.code) / (self.streams() * WEIGHTS_PER_LOAD.get(self.name, 32))


@dataclass
class Kernel:
    family: str
    name: str
    target: int
    registers: int
    spilled_bytes: int
    code: list[Instruction]

    def inner_loops(self) -> list[list[Instruction]]:
        branches = [
            (i, re.findall(r"0x([0-9a-f]+)", i.operands)) for i in self.code if i.opcode.startswith("BRA")
        ]
        spans = [(int(to[-1], 16), i.address) for i, to in branches if to and int(to[-1], 16) < i.address]
        inner = [a for a in spans if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in spans)]
        return [[i for i in self.code if start <= i.address <= end] for start, end in inner]

    def per_product(self) -> float | None:
        """For a fast kernel, all of its main loop's instructions for each 4,096 multiply-adds."""
        if not self.family.startswith("matmul_fast"):
            return None
        for code in self.inner_loops():
            # 7.5 takes four instructions of 8 by 8 by 16 for one of 16 by 8 by 32.
            if products := sum(
                0.25 if ".8816" in i.opcode else 1 for i in code if i.opcode.startswith("IMMA")
            ):
                return len(code) / products
        return None

    def main_loops(self) -> dict[str, Loop]:
        """For each name, the innermost loop that streams the most weights. Of two such, it is the shorter."""
        loops = []
        for code in self.inner_loops():
            names = {i.loop_name for i in code if i.streams_weights()}
            if len(names) == 1 and (name := names.pop()):
                loops.append(Loop(name, code))
        return {loop.name: loop for loop in sorted(loops, key=lambda loop: (loop.streams(), -len(loop.code)))}

    def tensor_instructions(self) -> str:
        return " ".join(
            sorted({i.opcode.split(".")[0] for i in self.code if re.match(r"[IHQ]MMA", i.opcode)})
        )

    def faults(self) -> list[str]:
        faults = []
        if self.spilled_bytes:
            faults.append(f"spills {self.spilled_bytes} bytes")
        if self.name in BUDGETS and self.target == 86:
            loops = self.main_loops()
            for name, budget in BUDGETS[self.name].items():
                if name not in loops:
                    faults.append(f"has no loop for {name}")
                elif (cost := loops[name].per_weight()) > budget:
                    faults.append(
                        f"takes {cost:.2f} instructions per weight of {name}, where {budget} are allowed"
                    )
        if (limit := PRODUCT_BUDGETS.get(self.name)) and self.target in PRODUCT_TARGETS:
            if (each := self.per_product()) is None:
                faults.append("has no main loop")
            elif each > limit:
                faults.append(f"takes {each:.2f} instructions for a product, where {limit} are allowed")
        if TENSOR_KERNELS.fullmatch(self.name) and not self.tensor_instructions():
            faults.append("has no tensor-core instruction")
        return [f"{self.name} on sm_{self.target} {fault}" for fault in faults]


def run(*command: str | Path) -> str:
    try:
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
    except FileNotFoundError:
        sys.exit(f"{command[0]} was not found: run `tools/setup cuda` and `. tools/env.sh`")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout}")
    return result.stdout


def built_ptx() -> Path:
    """Builds the crate, and gives the folder that its build script wrote."""
    build = ["cargo", "build", "--release", "--lib", "--message-format=json", "--manifest-path"]
    for line in run(*build, ROOT / "Cargo.toml").splitlines():
        if (
            '"build-script-executed"' in line
            and "piebald" in Path(out := json.loads(line)["out_dir"]).parent.name
        ):
            return Path(out)
    sys.exit("cargo didn't run piebald's build script")


def type_names() -> list[str]:
    """By their numbers: those of kernels/params/tensors.h, and then the list of block formats."""
    header, formats = (
        (ROOT / "kernels" / name).read_text() for name in ("params/tensors.h", "formats/all.cuh")
    )
    names = re.findall(r"^\s*TYPE_(?!FIRST_BLOCK)(\w+),", header, re.MULTILINE)
    return [name.lower() for name in names + re.findall(r"^\s*X8?\((\w+),", formats, re.MULTILINE)]


def name_loops(ptx: Path, target: int, kernels: list[Kernel]) -> None:
    """Gives each instruction the type that was last named before it in the PTX.

    Comments don't reach machine code, but line numbers do. So a copy is assembled in which type N is line N + 1.
    """
    text = LOOP_TYPE.sub(lambda found: f".loc 1 {int(found[1]) + 1} 0", ptx.read_text())
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder) / "named.ptx", Path(folder) / "named.cubin"
        source.write_text(f'{text}\n.file 1 "types"\n')
        run("ptxas", "--generate-line-info", f"-arch=sm_{target}", source, "-o", cubin)
        listing = run("nvdisasm", "--print-code", "--print-line-info", cubin)
    sections = {text.split(":")[0]: text for text in listing.split("\n.text.")[1:]}
    types = type_names()
    for kernel in kernels:
        name, named = None, []
        for line in sections[kernel.name].splitlines():
            if found := re.search(r'//## File ".*types", line (\d+)', line):
                name = types[int(found[1]) - 1]
            elif found := INSTRUCTION.search(line):
                named.append((found[2], name))
        if [opcode for opcode, _ in named] != [i.opcode for i in kernel.code]:
            sys.exit(f"line numbers change the machine code of {kernel.name} on sm_{target}")
        for instruction, (_, name) in zip(kernel.code, named, strict=True):
            instruction.loop_name = name


def assemble(family: str, versions: dict[int, Path], target: int, only: list[str]) -> list[Kernel]:
    ptx = versions[max(version for version in versions if version <= target)]
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernels.cubin"
        log = run(
            "ptxas", "-v", *(f"--entry={name}" for name in only), f"-arch=sm_{target}", ptx, "-o", cubin
        )
        listing = run("cuobjdump", "-sass", cubin)
    usage = re.findall(
        r"properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill stores.*\s.*Used (\d+) reg", log
    )
    code = {text.split()[0]: INSTRUCTION.findall(text) for text in listing.split("Function : ")[1:]}
    if {name for name, _, _ in usage} != set(code):
        sys.exit(f"can't read what ptxas says of {family}:\n{log}")
    kernels = [
        Kernel(
            family,
            name,
            target,
            int(registers),
            int(spilled),
            [Instruction(int(a, 16), b, c) for a, b, c in code[name]],
        )
        for name, spilled, registers in sorted(usage)
    ]
    if family.startswith(DECODE_FAMILIES):
        name_loops(ptx, target, kernels)
    return kernels


def print_tables(kernels: list[Kernel]) -> None:
    print("| Kernel | Target | Registers | Spilled bytes | Loads × bytes | Tensor cores |")
    print("|---|---|---|---|---|---|")
    for k in kernels:
        cells = [k.registers, k.spilled_bytes, load_widths(k.code), k.tensor_instructions()]
        print(f"| {k.name} | sm_{k.target} | {' | '.join(map(str, cells))} |")
    if loops := [(k, loop) for k in kernels for _, loop in sorted(k.main_loops().items())]:
        print("\n| Kernel | Target | Main loop | Loads × bytes | Instructions per weight | Budget |")
        print("|---|---|---|---|---|---|")
    for k, loop in loops:
        budget = BUDGETS.get(k.name, {}).get(loop.name, "") if k.target == 86 else ""
        cells = [loop.name, load_widths(loop.code), f"{loop.per_weight():.2f}", budget]
        print(f"| {k.name} | sm_{k.target} | {' | '.join(map(str, cells))} |")
    if costs := [(k, each) for k in kernels if (each := k.per_product())]:
        print("\n| Kernel | Target | Instructions for 4,096 multiply-adds | Budget |\n|---|---|---|---|")
    for k, each in costs:
        limit = PRODUCT_BUDGETS.get(k.name, "") if k.target in PRODUCT_TARGETS else ""
        print(f"| {k.name} | sm_{k.target} | {each:.2f} | {limit} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--targets", type=int, nargs="+", default=TARGETS, metavar="SM", help="default: %(default)s"
    )
    parser.add_argument(
        "--families", nargs="+", metavar="NAME", help="files of kernels/, without .cu (default: all)"
    )
    parser.add_argument("--kernels", nargs="+", default=[], metavar="NAME", help="only these, of one family")
    parser.add_argument(
        "--ptx", type=Path, metavar="FOLDER", help="take FAMILY.compute_NN.ptx from here, without building"
    )
    parser.add_argument("--check", action="store_true", help="fail on a spill or a missed budget")
    options = parser.parse_args()

    families: dict[str, dict[int, Path]] = {}
    for path in sorted((options.ptx or built_ptx()).glob("*.compute_*.ptx")):
        family, version, _ = path.name.split(".")
        families.setdefault(family, {})[int(version.removeprefix("compute_"))] = path
    if not families:
        sys.exit("the build has no kernels: run `tools/setup cuda`")
    if unknown := set(options.families or []) - set(families):
        parser.error(f"no family {', '.join(unknown)}; the families are {', '.join(families)}")
    if min(options.targets) < 75:
        parser.error("the oldest target is 75")

    jobs = [
        (family, families[family], target, options.kernels)
        for family in options.families or families
        for target in options.targets
        if target >= min(families[family])
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = [kernel for found in pool.map(lambda job: assemble(*job), jobs) for kernel in found]
    print_tables(kernels)
    if options.check and (faults := [fault for kernel in kernels for fault in kernel.faults()]):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
