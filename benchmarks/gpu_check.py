"""Run the tests that need an accelerator, then the speed benchmark on it. The output is Markdown, for the docs."""

import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ["programs-20", "programs-100", "mlp", "cnn", "25M"]


def run(*words: str) -> int:
    return subprocess.call([sys.executable, *words], cwd=ROOT)


def time_reseeding(kind: str) -> None:
    """train.py seeds each micro-batch. After that, cuDNN may build an RNN's dropout state anew."""
    module = torch.get_device_module(kind)
    rnn, inputs = torch.nn.LSTM(128, 128, 2, dropout=0.1).to(kind), torch.randn(32, 32, 128, device=kind)
    for label in ("warming up", "without seeding", "with seeding"):
        start = time.perf_counter()
        for seed in range(100):
            if label == "with seeding":
                torch.manual_seed(seed)
            rnn(inputs)[0].sum().backward()
        module.synchronize()
        print(f"A pass of an LSTM with dropout, {label}: {10 * (time.perf_counter() - start):.2f} ms")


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
    time_reseeding(kind)
    raise SystemExit(tests or speed or full_batch)


if __name__ == "__main__":
    main()
