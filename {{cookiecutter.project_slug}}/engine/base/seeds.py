"""Seeds: every draw depends on the work being done, never on the rank or worker that does it."""

from __future__ import annotations

import hashlib
import random
import sys

import torch


def seed_for(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "big")


def reseed(*key: object, device: torch.device | None = None) -> None:
    seed = seed_for(*key)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device, which is slow
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def next_draws() -> tuple[object, ...]:
    """One number from each generator, which shows whether anything has drawn from them."""
    numpy = sys.modules.get("numpy")
    return torch.rand(1).item(), random.random(), numpy and numpy.random.random()
