"""Run the tests that need an accelerator, then the speed benchmark on it. The output is Markdown, for the docs."""

import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ["programs-20", "programs-100", "mlp", "cnn", "25M"]


def run(*words: str) -> int:
    return subprocess.call([sys.executable, *words], cwd=ROOT)


def main() -> None:
    if not torch.accelerator.is_available():
        raise SystemExit("torch finds no accelerator here, so there is nothing to check.")
    kind, ranks = str(torch.accelerator.current_accelerator()), min(2, torch.accelerator.device_count())
    name = getattr(torch.get_device_module(kind), "get_device_name", lambda: kind)()
    tests = run("-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py")
    print(f"\n{ranks} × {name}: the tests {'FAILED' if tests else 'passed'}.\n", flush=True)
    systems = ["--only", "Tuned DDP", "Whole batches", "train.py", "Model alone"]
    speed = run("benchmarks/speed.py", *WORKLOADS, "--rounds=3", f"--device={kind}", f"--ranks={ranks}", *systems)
    full_batch = run("benchmarks/full_batch.py", "--rounds=3", f"--device={kind}")
    raise SystemExit(tests or speed or full_batch)


if __name__ == "__main__":
    main()
