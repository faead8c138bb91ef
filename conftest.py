"""Settings that must be made before JAX and NumPy load."""

import importlib.metadata
import os
from typing import Any

# The suite's time goes into compiling small programs, and unoptimised code compiles several times
# faster. `.ci/run` trains without these flags.
flags = ["--xla_backend_optimization_level=0"]
if importlib.metadata.version("jaxlib").startswith(("0.7.", "0.8.", "0.9.", "0.10.")):
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# OpenBLAS threads spin while they wait, which starves the other test worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser: Any) -> None:
    text = "take this accelerator's routes on the CPU, and round products as it does"
    parser.addoption("--emulate", choices=["gpu", "tpu"], help=text)
