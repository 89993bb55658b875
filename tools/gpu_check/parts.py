"""What each part of the check builds and runs."""

import importlib.util
import shutil
import sys

from programs import ROOT
from running import Program, Runner

MOST_RANKS = 12  # of any test
PEER_SUITES = [
    f"peer_{name}"
    for name in (
        *("own", "streams", "typed", "cuts", "reduction", "running", "collectives"),
        *("errors", "misuse", "overlap", "moe", "moe_graph", "reshard", "sweep"),
    )
]
# Ranks that share a GPU must not wait in one queue, or for a kernel to be loaded.
SHARING = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
PROGRAMS = {
    "kernels": ["kernels", "example"],
    "bench": ["bench"],
    "suites": ["typed", "cuts", "reduction", "running", "backward", "collectives", "gpu"],
    "tokens": ["token_drop", "moe", "moe_graph", "reshard"],
    "failures": ["failure", "errors", "misuse", "overlap"],
    "sanitizer": ["kernels", "token_drop", "moe"],
    "tune": ["bench"],
    "peer": ["peer_example", "bench", "peer_processes", *PEER_SUITES],
    "sweeps": ["sweep"],
    "conformance": ["conformance"],
}

Built = dict[str, list[str]]


def target_of(workload: str, contender: str, peer: str) -> float:
    """The least share of the peer's speed."""
    if contender == "nccl":
        return {"memcpy": 0.9, "by_hand": 1.0}.get(peer, 0)
    size = workload.rpartition("/")[2]
    is_small = size.endswith("KiB") and int(size.removesuffix("KiB")) <= 256
    return ({"by_hand": 2.0} if is_small else {"memcpy": 0.8}).get(peer, 0)


def print_ratios(figures: dict[str, dict[str, float]], contender: str, rehearsal: bool) -> None:
    if rehearsal:
        print("These times are the emulator's and mean nothing.")
    for workload, row in figures.items():
        if (ours := row.get(contender)) and ("peer" in row) == (contender == "peer"):
            peers = [peer for peer in ("memcpy", "by_hand", "nccl", "torch") if peer in row and peer != contender]
            targets = {peer: target_of(workload, contender, peer) for peer in peers}
            ratios = [
                f"{row[peer] / ours:.2f} of {peer}'s speed"
                + (f" (below {targets[peer]:.0%})" if not rehearsal and row[peer] / ours < targets[peer] else "")
                for peer in peers
            ]
            print(f"{workload:48}{ours:10.1f} us  {', '.join(ratios)}")


class Parts:
    """Each method is a part."""

    def __init__(self, runner: Runner, rehearsal: bool) -> None:
        self.runner, self.results, self.rehearsal = runner, runner.results, rehearsal

    def _program(self, command: list[str], processes: int = 0, thinning: int = 1, words: str = "") -> Program:
        """The emulator's ranks are threads. In a rehearsal they keep their meshes as processes do."""
        if self.rehearsal:
            thinning, words = max(thinning, 40), f"{words} kept" if processes > 1 else words
        settings = {"SHARDWRIGHT_TEST_THINNING": str(thinning), "SHARDWRIGHT_TEST_NCCL": words}
        if self.rehearsal:
            return Program(
                command, settings | {"SHARDWRIGHT_EMULATOR_CONNECT": "lazy"}, processes if processes == 1 else 0
            )
        return Program(command, settings, processes)

    def kernels(self, built: Built) -> None:
        self.runner.run_tests("kernels", self._program(built["kernels"], 1))
        self.runner.run("example", Program(built["example"]))

    def suites(self, built: Built) -> None:
        for name, command in built.items():
            self.runner.run_tests(name, self._program(command, MOST_RANKS))
        self.runner.run_tests("running, ordered", self._program(built["running"], MOST_RANKS, words="ordered"))

    def tokens(self, built: Built) -> None:
        for name, command in built.items():
            self.runner.run_tests(name, self._program(command, MOST_RANKS))

    def failures(self, built: Built) -> None:
        self.runner.run_tests("failure", self._program(built["failure"], 2), each_alone=True)
        # The ranks of these share variables, so each is a thread with a GPU of its own.
        for name in ("errors", "misuse", "overlap"):
            self.runner.run_tests(name, self._program(built[name]))

    def sweeps(self, built: Built) -> None:
        self.runner.run_tests("sweep", self._program(built["sweep"], MOST_RANKS, thinning=16))

    def conformance(self, built: Built) -> None:
        for name in ["torch_faults", "ltd", "moe"] + ([] if self.rehearsal else ["redistribute"]):
            command = [*built["conformance"], str(ROOT / f"tests/data/{name}.jsonl")]
            for line in self.runner.run(name, self._program(command, MOST_RANKS)).splitlines()[-1:]:
                print(f"{name}: {line}")

    def sanitizer(self, built: Built) -> None:
        """On one rank. Without the sanitizer, the same tests run by themselves."""
        tools = ["memcheck", "racecheck", "synccheck", "initcheck"]
        if self.rehearsal or shutil.which("compute-sanitizer") is None:
            self.results.record("skipped", f"{', '.join(tools)}: they need compute-sanitizer and a real GPU")
            tools = [""]
        filters = {"kernels": [], "token_drop": ["-tce=*are split"], "moe": ["-tc=one rank*"]}
        for tool in tools:
            # NCCL probes the driver with calls that are allowed to fail.
            under = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            for name, command in built.items():
                plain = self._program([*command, *filters[name]], 1, thinning=10)
                program = Program(plain.command, plain.settings, plain.processes, under if tool else [])
                self.runner.run(f"{name}, {tool or 'no sanitizer'}", program)

    def bench(self, built: Built) -> None:
        self._time(built, "nccl")

    def peer(self, built: Built) -> None:
        """The ranks of its suites are threads, which take the GPUs in turn."""
        self.runner.run("example", Program(built["peer_example"], SHARING))
        self._time(built, "peer")
        self.runner.run_tests("processes", self._program(built["peer_processes"], 3), each_alone=True)
        for name in PEER_SUITES:
            program = self._program(built[name], thinning=4)
            self.runner.run_tests(name.removeprefix("peer_"), Program(program.command, program.settings | SHARING))

    def _time(self, built: Built, backend: str) -> None:
        options = ["--rehearse"] * self.rehearsal + ["--peer"] * (backend == "peer")
        settings = SHARING if backend == "peer" else {}
        output = self.runner.run("benchmarks", Program([*built["bench"], *options], settings))
        self.results.add_figures(output)
        for line in output.splitlines():
            if line.startswith("skipped "):
                self.results.record("skipped", line.removeprefix("skipped "))
        if importlib.util.find_spec("torch") is None:
            self.results.record("skipped", "the PyTorch peer: this Python has no torch")
        else:
            peer = Program([sys.executable, str(ROOT / "bench/gpu_torch_peer.py"), *options])
            self.results.add_figures(self.runner.run("the PyTorch peer", peer))
        print_ratios(self.results.figures(), backend, self.rehearsal)

    def tune(self, built: Built) -> None:
        output = self.runner.run(
            "launch shapes", Program([*built["bench"], "--tune", *["--rehearse"] * self.rehearsal])
        )
        self.results.add_figures(output)
        if self.rehearsal:
            print("These shapes come from the emulator's times and mean nothing.")
        print("".join(line for line in output.splitlines(keepends=True) if not line.startswith("{")), end="")
