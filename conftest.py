"""Settings that must be made before JAX and NumPy load. Subprocesses inherit them."""

import gc
import importlib.metadata
import os
from pathlib import Path
from typing import Any

# The suite's time goes into compiling small programs, and unoptimised code compiles several times
# faster. `.ci/install` trains without these flags.
flags = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith(("0.7.", "0.8.", "0.9.", "0.10.")):
    flags.append("--xla_cpu_use_fusion_emitters=false")
cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "optax-mup", "tests")
for name, value in {
    "XLA_FLAGS": " ".join(flags),
    "JAX_NUM_CPU_DEVICES": "8",
    # Entries are keyed by the program, the flags and the compiler, so none can be stale.
    "JAX_COMPILATION_CACHE_DIR": str(cache),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    # A source location for every operation is a large part of lowering.
    "JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS": "0",
    # OpenBLAS threads spin while they wait, which starves the other test worker.
    "OPENBLAS_NUM_THREADS": "1",
}.items():
    os.environ.setdefault(name, value)
# XLA starts threads for every core that it may use, and two workers' threads slow each other.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)
# Tracing makes millions of objects that live on, and the collector would search them all the time.
gc.set_threshold(100_000, 50, 100)


def pytest_addoption(parser: Any) -> None:
    text = "take this accelerator's routes on the CPU, and round products as it does"
    parser.addoption("--emulate", choices=["gpu", "tpu"], help=text)
