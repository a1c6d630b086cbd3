"""Runs the tests and benchmarks on a GPU in parts, the most telling first: ``python -m tests.gpu.parts [PART ...]``.

Each part is stopped after 8 minutes. Its output is written to a file as it comes, so a run that is cut off still tells.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

SECONDS = 460
_OWN_PARTS = {
    "kernels": ["test_tensor_cores.py", "test_graphs.py", "test_residency.py", "test_products.py"],
    "clusters": ["test_cluster.py", "test_nccl.py"],
}
_OTHERS = sorted({path.name for path in Path(__file__).parent.glob("test_*.py")}.difference(*_OWN_PARTS.values()))
TESTS = {"kernels": _OWN_PARTS["kernels"], "ops": _OTHERS, "clusters": _OWN_PARTS["clusters"]}
BENCHMARKS = ("mlp", "gpt", "resnet")


def command_for(part, marker):
    if part in BENCHMARKS:
        return ["benchmarks.gpu", part]
    workers = min(max(os.cpu_count() * 3 // 4, 2), 12)  # each has a CUDA context
    options = ["-m", marker, "-v", "--tb=short", "-n", str(workers), "--dist", "worksteal"]
    return ["pytest", *options, *(str(Path(__file__).parent / name) for name in TESTS[part])]


def run(arguments, log, seconds=SECONDS):
    """Returns the outcome in a word."""
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, "-u", "-m", *arguments], stdout=file, stderr=subprocess.STDOUT)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except psutil.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()
        return "stopped"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join([*TESTS, *BENCHMARKS]))
    parser.add_argument("--results", type=Path, default="build/gpu-results")
    parser.add_argument("--marker", choices=["gpu", "stand_in"], default="gpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*TESTS, *BENCHMARKS}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    options.results.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for part in options.parts or [*TESTS, *BENCHMARKS]:
        log, began = options.results / f"{part}.txt", time.monotonic()
        outcomes.append(run(command_for(part, options.marker), log))
        print(f"== {part}: {outcomes[-1]} after {time.monotonic() - began:.0f} s; see {log}")
        print(
            *log.read_text().splitlines()[-1 if part in TESTS and outcomes[-1] == "passed" else -12 :],
            sep="\n",
            flush=True,
        )
    sys.exit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
