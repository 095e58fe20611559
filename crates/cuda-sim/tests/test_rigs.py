"""What a rig sets: devices, faults on request, the clock and the counters; and the tools/sim script."""

import ctypes
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from compilers import nvcc
from cuda import Cuda
from harness import PAIR, PEERS, RIGS, ROOT, THREE, Case, library_folder, simulate
from test_kernel_faults import KernelCase, kernel


def describe(cuda: Cuda) -> list[tuple[str, str, bytes]]:
    cards = []
    for device in range(cuda.get("cuDeviceGetCount")):
        name, uuid, bus = (ctypes.create_string_buffer(size) for size in (64, 16, 16))
        cuda.call("cuDeviceGetName", name, 64, device)
        cuda.call("cuDeviceGetUuid_v2", uuid, device)
        cuda.call("cuDeviceGetPCIBusId", bus, 16, device)
        assert cuda.get("cuDeviceGetByPCIBusId", bus) == device
        capability = ".".join(str(cuda.get("cuDeviceGetAttribute", which, device)) for which in (75, 76))
        cards.append((name.value.decode(), capability, uuid.raw))
    return cards


class Rigs(Case):
    def test_shipped_rigs(self) -> None:
        runs = {path.stem: self.clean(describe, path) for path in RIGS.iterdir()}
        capabilities = {name: [card[1] for card in run.value] for name, run in runs.items()}
        expected = {PAIR: ["12.0", "8.6"], THREE: ["7.5", "8.6", "8.9"], PEERS: ["8.6"] * 2, "h100": ["9.0"]}
        self.assertEqual(capabilities, expected)
        self.assertEqual(len({card[2] for run in runs.values() for card in run.value}), 8)
        self.assertEqual(runs[PAIR].value[0][0], "GeForce RTX 5060 Ti")
        self.assertFalse(any(device["context_created"] for device in runs[PAIR].stats["devices"]))

    def test_bad_rigs_and_settings_are_named(self) -> None:
        text = (RIGS / f"{PAIR}.toml").read_text()
        cases: list[tuple[str, dict[str, object], str]] = [
            (text.replace("link_gbs", "link_gb"), {}, "unknown field `link_gb`, expected one of"),
            (text.replace("427.0", "0.0"), {}, "bandwidth_gbs is 0"),
            (text + "clock_mhz = -1", {}, "clock_mhz is -1"),
            (text.replace('"8.6"', '"86"'), {}, 'compute capability "86"'),
            (text + "[faults]\nlose_device = 2", {}, "lose_device is 2"),
            ("exchange_latency_us = -1\n" + text, {}, "exchange_latency_us is -1"),
            (text, {"faults": "stall_device=2,stall_seconds=1"}, "stall_device is 2"),
            (text, {"faults": "stall_device=1"}, "need each other"),
            (text, {"faults": "fail_alloc=1"}, "`fail_allocation`"),
            (text, {"seed": "many"}, "CUDA_SIM_SEED"),
        ]
        with tempfile.NamedTemporaryFile() as file:
            for rig, settings, phrase in cases:
                Path(file.name).write_text(rig)
                run = simulate(describe, Path(file.name), **settings)
                self.assertEqual(run.error, "NO_DEVICE")
                self.assertIn(phrase, run.findings[0])

    def test_entry_points_by_name_and_version(self) -> None:
        def scenario(cuda: Cuda) -> None:
            for name, version, symbol in (
                ("cuCtxCreate", 13000, "_v4"),
                ("cuCtxCreate", 11000, ""),
                ("cuMemAlloc", 13000, ""),
            ):
                found = ctypes.c_void_p()
                cuda.call("cuGetProcAddress_v2", name.encode(), ctypes.byref(found), version, 0, None)
                assert found.value == ctypes.cast(cuda.library[name + symbol], ctypes.c_void_p).value
            assert cuda.status("cuGetProcAddress", b"cuNothing", ctypes.byref(found), 13000, 0) == "NOT_FOUND"

        self.clean(scenario)

    def test_a_large_allocation_costs_the_host_nothing(self) -> None:
        def scenario(cuda: Cuda) -> int:
            cuda.context()
            before, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 12 << 30
            last = cuda.alloc(size) + size - 4
            cuda.call("cuMemsetD32_v2", last, 7, 1)
            assert cuda.download(last, 1)[0] == 7
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

        self.assertLess(self.clean(scenario).value, 32 << 10)


class FaultsOnRequest(KernelCase):
    def test_a_substitute_replaces_only_the_module_with_its_kernels(self) -> None:
        def scenario(cuda: Cuda) -> int:
            cuda.context()
            cuda.kernel(nvcc("features"), "atomics")
            cuda.launch(kernel(cuda, "fill_bytes"), 1, 1, value := cuda.alloc(1), 1)
            return int(cuda.download(value, 1, np.int8)[0])

        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_text(nvcc("planted").replace("%rs1, 1;", "%rs1, 9;"))
            self.assertEqual(
                [self.clean(scenario, substitute=path).value for path in ("", file.name)], [1, 9]
            )
        self.caught(simulate(scenario, substitute=file.name), "FILE_NOT_FOUND", "CUDA_SIM_SUBSTITUTE")

    def test_the_nth_allocation_fails_once(self) -> None:
        def scenario(cuda: Cuda) -> list[int]:
            cuda.context()
            calls = enumerate(["cuMemAlloc_v2", "cuMemAllocHost_v2", "cuMemAlloc_v2"], 1)
            result = ctypes.byref(ctypes.c_uint64())
            return [number for number, name in calls if cuda.status(name, result, 4) == "OUT_OF_MEMORY"]

        self.assertEqual(self.clean(scenario).value, [])
        for number in (1, 2, 3):
            self.assertEqual(self.clean(scenario, faults=f"fail_allocation={number}").value, [number])

    def test_direct_peer_writes_are_dropped_and_staged_ones_are_not(self) -> None:
        def scenario(cuda: Cuda) -> list[int]:
            theirs, target = cuda.context(0), cuda.upload(np.zeros(4, np.int32))
            ours, source = cuda.context(1), cuda.upload(np.array([5], np.int32))
            cuda.call("cuCtxEnablePeerAccess", theirs, 0)
            cuda.launch(kernel(cuda, "increment"), 1, 2, target)
            cuda.call("cuMemcpyPeerAsync", target + 8, theirs, source, ours, 4, 0)
            cuda.sync()
            cuda.call("cuCtxDisablePeerAccess", theirs)
            cuda.call("cuMemcpyPeerAsync", target + 12, theirs, source, ours, 4, 0)
            cuda.sync()
            cuda.use(theirs)
            return [int(value) for value in cuda.download(target, 4)]

        self.assertEqual(self.clean(scenario, PEERS).value, [1, 1, 5, 5])
        self.assertEqual(self.clean(scenario, PEERS, faults="drop_peer_writes=true").value, [0, 0, 0, 5])
        self.assertEqual(simulate(scenario, PAIR).error, "PEER_ACCESS_UNSUPPORTED")

    def test_a_lost_device(self) -> None:
        def scenario(cuda: Cuda) -> list[str]:
            statuses = []
            for device in (1, 0):
                cuda.context(device)
                for _ in range(2):
                    cuda.launch(kernel(cuda, "bounded"), 1, 1, 0)
                    statuses.append(cuda.status("cuCtxSynchronize"))
            return statuses

        self.assertEqual(self.clean(scenario).value, ["SUCCESS"] * 4)
        with tempfile.NamedTemporaryFile() as file:
            rig = Path(file.name)
            rig.write_text(
                (RIGS / f"{PAIR}.toml").read_text() + "[faults]\nlose_device = 1\nlose_after_kernels = 2"
            )
            self.assertEqual(
                self.clean(scenario, rig).value, ["SUCCESS", "DEVICE_UNAVAILABLE", "SUCCESS", "SUCCESS"]
            )


def timed(what: str, cuda: Cuda) -> float:
    """The microseconds that some work takes on the RTX 3060, from an idle start."""
    size = 690_000
    theirs, remote = cuda.context(0), cuda.alloc(size)
    ours, stream, values = cuda.context(1), cuda.stream(), cuda.upload(np.zeros(2 * size, np.int8))
    empty, increment, side = kernel(cuda, "bounded"), kernel(cuda, "increment"), cuda.stream()
    with cuda.capture(stream) as graph:
        for _ in range(10):
            cuda.launch(empty, 1, 1, 0, stream=stream)
    start = cuda.record(stream)
    match what:
        case "launches":
            for _ in range(10):
                cuda.launch(empty, 1, 1, 0, stream=stream)
        case "graph":
            cuda.call("cuGraphLaunch", graph, stream)
        case "kernel":
            cuda.launch(increment, size // 1000, 250, values, stream=stream)
        case "copy":
            cuda.call("cuMemcpyDtoDAsync_v2", values + size, values, size, stream)
        case "upload":
            cuda.call("cuMemcpyHtoDAsync_v2", values, cuda.pinned(size // 4).ctypes.data, size, stream)
        case "peer":
            cuda.call("cuMemcpyPeerAsync", remote, theirs, values, ours, size, stream)
        case "two peers":
            for part, each in enumerate((stream, side)):
                cuda.call(
                    "cuMemcpyPeerAsync", remote + part * size // 2, theirs, values, ours, size // 2, each
                )
            cuda.wait(stream, cuda.record(side))
    return cuda.microseconds(start, cuda.record(stream))


class ClockAndCounters(KernelCase):
    def test_the_formula(self) -> None:
        # 690,000 bytes take 2 µs at 345 GB/s, and 86.25 µs at 8 GB/s.
        expected = {
            "launches": 10 * 5 + 2,
            "graph": 5 + 10 * 1,
            "kernel": 5 + 2 + 2 * 2,
            "copy": 5 + 2 + 2 * 2,
            "upload": 5 + 7.5 + 86.25,
            "peer": 5 + 15 + 86.25,
            "two peers": 5 + 15 + 86.25,
        }
        for what, microseconds in expected.items():
            for seed in range(4):
                with self.subTest(what, seed=seed):
                    self.assertAlmostEqual(self.clean(partial(timed, what), seed=seed).value, microseconds, 3)

    def test_counters(self) -> None:
        def scenario(cuda: Cuda) -> None:
            theirs, remote = cuda.context(1), cuda.alloc(256)
            ours, stream, values = cuda.context(0), cuda.stream(), cuda.alloc(256)
            host, increment = cuda.pinned(64), kernel(cuda, "increment")
            with cuda.capture(stream) as graph:
                cuda.launch(increment, 2, 32, values, stream=stream)
            cuda.call("cuMemcpyHtoDAsync_v2", values, host.ctypes.data, 256, stream)
            cuda.launch(increment, 1, 20, values, stream=stream)
            cuda.call("cuGraphLaunch", graph, stream)
            cuda.call("cuGraphLaunch", graph, stream)
            cuda.call("cuMemcpyPeerAsync", remote, theirs, values, ours, 100, stream)
            cuda.wait(other := cuda.stream(), cuda.record(stream))
            cuda.call("cuStreamSynchronize", other)
            cuda.call("cuMemFree_v2", values)

        stats = self.clean(scenario).stats
        process = {"peer_copies": 1, "peer_bytes": 100, "host_copies": 1, "host_bytes": 256, "event_waits": 1}
        self.assertEqual(stats, stats | process | {"host_syncs": 1, "live_pinned_allocations": 1})
        first, second = stats["devices"]
        counts = {"kernels": 3, "kernel_launches": 1, "graph_launches": 2, "global_bytes_read": 80 + 2 * 256}
        memory = {
            "allocations": 1,
            "live_allocations": 0,
            "peak_bytes": 130 << 20,
            "peak_requested_bytes": 256,
        }
        self.assertEqual(first, first | counts | memory)
        self.assertEqual(second, second | {"kernels": 0, "live_bytes": 256, "context_created": True})
        by_kernel = first["by_kernel"]["increment"]
        self.assertEqual((by_kernel["direct"], by_kernel["in_graphs"]), (1, 2))
        body = nvcc("planted").split(".entry increment")[1].split("}")[0]
        self.assertEqual(first["warp_instructions"], 5 * (body.count(";") - body.count(".reg")))
        self.assertGreater(stats["modelled_seconds"], 40e-6)


class Script(Case):
    def sim(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, "CUDA_SIM_DIR": library_folder()}
        command = [ROOT / "tools/sim", *arguments]
        return subprocess.run(command, cwd=RIGS, env=environment, text=True, capture_output=True, check=False)

    def test_it_passes_on_arguments_output_and_status(self) -> None:
        result = self.sim("h100", "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "a b", "")
        self.assertEqual((result.stdout, result.stderr, result.returncode), ("a b||", "", 7))

    def test_the_library_has_both_names_and_the_inner_rig_wins(self) -> None:
        client = (
            "import ctypes; a, b = map(ctypes.CDLL, ['libcuda.so', 'libcuda.so.1']); count = ctypes.c_int();"
            "print(b.cuDeviceGetCount(ctypes.byref(count)), a.cuInit(0), b.cuDeviceGetCount(ctypes.byref(count)),"
            "count.value)"
        )
        result = self.sim("h100", ROOT / "tools/sim", f"./{THREE}.toml", sys.executable, "-c", client)
        self.assertEqual(result.stdout, "3 0 0 3\n", result.stderr)

    def test_an_unknown_rig_lists_the_known_ones(self) -> None:
        result = self.sim("h200", "true")
        self.assertEqual((result.stdout, result.returncode), ("", 2))
        self.assertRegex(result.stderr, f"(?s)'h200'.*{PAIR} h100")
