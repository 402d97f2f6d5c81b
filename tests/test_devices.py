"""Choosing a device, on machines that are described by what torch and the environment report there."""

import os
import socket
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Data

import ddp_extras
import train
from ddp_extras.advice import explain_error
from ddp_extras.cpu_tuning import tuned_for_cpu
from ddp_extras.devices import check_devices, check_float64, compare_devices

NVIDIA = {"accelerator": "cuda", "count": 4, "backend": "nccl"}
ONE_EACH = NVIDIA | {"count": 1, "env": {"CUDA_VISIBLE_DEVICES": "0"}}
MAC = {"accelerator": "mps", "count": 1}
NO_DRIVER = {"accelerator": "cuda"}
REFUSALS = (train.UserError, ddp_extras.UserError)


def under_torchrun(machine, local_rank):
    return machine | {"env": machine.get("env", {}) | {"LOCAL_RANK": str(local_rank), "TORCHELASTIC_RUN_ID": "x"}}


def pretend(patch, accelerator="", count=0, backend="", env=(), uuid="", host="a"):
    """No vendor's name, tool or torch.version.cuda is anywhere, as on a Hygon DCU."""
    module = SimpleNamespace(
        device_count=lambda: count,
        is_available=lambda: bool(count) and accelerator == "cuda",
        set_device=lambda index: None,
        get_device_properties=lambda device: SimpleNamespace(uuid=uuid),
    )
    patch.setattr(torch, accelerator or "cuda", module, raising=False)
    patch.setattr(torch, "get_device_module", lambda device: torch.cpu if device.type == "cpu" else module)
    patch.setattr(torch.accelerator, "is_available", lambda: bool(count))
    patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator))
    patch.setattr(torch.backends.cuda, "is_built", lambda: accelerator == "cuda")
    patch.setattr(dist, "is_backend_available", lambda name: name in ("gloo", backend))
    patch.setattr(socket, "gethostname", lambda: host)
    patch.setattr(os, "environ", dict(env))
    if backend:
        patch.setitem(dist.Backend.default_device_backend_map, accelerator, backend)
        patch.setitem(dist.Backend.backend_capability, backend, [accelerator])


def choose(wanted, *machines):
    """Each rank's device, and the note that rank 0 prints."""
    hosts, chosen, reports = [machine.get("host", "a") for machine in machines], [], []
    for rank, machine in enumerate(machines):
        with pytest.MonkeyPatch.context() as patch:
            pretend(patch, **machine)
            patch.setattr(train, "job", SimpleNamespace(size=len(hosts), local_rank=hosts[:rank].count(hosts[rank])))
            patch.setattr(dist, "get_rank", lambda: 1)
            device, _ = train.choose_device(wanted)
            check_devices(device, wanted, "fp32", lambda own: reports.append(own) or [own])
            chosen.append(str(device))
    return chosen, compare_devices(reports)


@pytest.mark.parametrize(
    "wanted, machines, expected",
    [
        ("auto", [{}, {}], "cpu cpu"),
        ("auto", [NO_DRIVER] * 2, "cpu cpu"),
        ("cpu", [NVIDIA] * 5, "cpu cpu cpu cpu cpu"),
        ("auto", [NVIDIA] * 2 + [NVIDIA | {"host": "b"}] * 2, "cuda:0 cuda:1 cuda:0 cuda:1"),
        ("cuda", [under_torchrun(NVIDIA, 3), under_torchrun(NVIDIA, 1)], "cuda:3 cuda:1"),
        ("auto", [NVIDIA | {"env": {"HIP_VISIBLE_DEVICES": "4,5,6,7"}}] * 2, "cuda:0 cuda:1"),  # ROCm and Hygon DCU
        ("auto", [{"accelerator": "xpu", "count": 2, "backend": "xccl"}] * 2, "xpu:0 xpu:1"),
        ("auto", [ONE_EACH | {"uuid": "x"}, ONE_EACH | {"uuid": "y"}], "cuda:0 cuda:0"),
        ("auto", [ONE_EACH, ONE_EACH | {"env": {"CUDA_VISIBLE_DEVICES": "1"}}], "cuda:0 cuda:0"),
        ("auto", [MAC], "mps:0"),
        ("auto", [MAC, MAC], "cpu cpu"),
        (
            "auto",
            [{"accelerator": "privateuseone", "count": 2, "backend": "hccl"}] * 2,
            "privateuseone:0 privateuseone:1",
        ),
    ],
)
def test_each_machine_gets_the_right_devices(wanted, machines, expected):
    assert choose(wanted, *machines)[0] == expected.split()


@pytest.mark.parametrize(
    "wanted, machines, message",
    [
        ("auto", [NVIDIA | {"count": 2}] * 3, "are 2 cuda device.*--nproc-per-node 2"),
        ("auto", [under_torchrun(ONE_EACH, rank) for rank in (0, 1)], "are 1 cuda device.*--nproc-per-node 1"),
        (
            "auto",
            [ONE_EACH, ONE_EACH],
            r"2 ranks on a share cuda:0 \(CUDA_VISIBLE_DEVICES=0\). Each rank needs its own",
        ),
        ("auto", [under_torchrun(NVIDIA, 4)], "are 4 cuda device"),
        ("cuda:1", [NVIDIA], "--device auto, .*CUDA_VISIBLE_DEVICES"),
        ("cuda", [{}], "torch offers cpu.*--device auto"),
        ("cuda", [NO_DRIVER], "torch offers cpu.*doctor.py"),
        ("gpu", [NVIDIA], "torch offers cuda"),
        ("mps", [MAC, MAC], "torch offers cpu to 2 rank"),
        ("auto", [NVIDIA, NO_DRIVER | {"host": "b"}], "rank 0 on a has cuda; rank 1 on b has cpu .*driver"),
    ],
)
def test_each_impossible_choice_is_explained(wanted, machines, message):
    with pytest.raises(REFUSALS, match=message):
        choose(wanted, *machines)


def test_falling_back_to_the_cpu_gives_the_reason():
    assert "this build of torch finds no accelerator" in choose("auto", {})[1]
    assert "driver is missing or old; CUDA_VISIBLE_DEVICES=" in choose("auto", ONE_EACH | {"count": 0})[1]
    assert "no backend for several ranks on mps" in choose("auto", MAC, MAC)[1]
    assert not choose("cpu", NVIDIA)[1]


def test_a_vendor_gpu_is_used_because_torch_offers_it(monkeypatch):
    pretend(monkeypatch, **under_torchrun(NVIDIA | {"count": 8, "env": {"HIP_VISIBLE_DEVICES": "0,1"}}, 1))
    monkeypatch.setattr(train, "job", SimpleNamespace(size=2, local_rank=1))
    assert train.choose_device("auto") == (torch.device("cuda", 1), "cpu:gloo,cuda:nccl")


def test_one_gpu_a_task_is_recognised_so_that_its_fix_can_be_given():
    assert "--gpus-per-node" in choose("auto", ONE_EACH | {"uuid": "x"}, ONE_EACH | {"uuid": "y"})[1]
    assert not choose("auto", ONE_EACH)[1] and not choose("auto", NVIDIA, NVIDIA)[1]
    assert "--gpus-per-node" in explain_error(RuntimeError("NCCL error: unhandled cuda error, invalid device ordinal"))


@pytest.mark.parametrize("own_cores, threads", [(True, 8), (False, 1)])
def test_threads_are_divided_only_among_ranks_that_share_their_cores_and_then_restored(monkeypatch, own_cores, threads):
    def all_gather(own):
        return [own, *((own[0], [-rank]) if own_cores else own for rank in range(1, 8))]

    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    with tuned_for_cpu(torch.device("cuda", 0), all_gather):
        assert chosen == [threads]
    assert chosen == [threads, 8]


def test_exact_sums_are_refused_on_mps():
    with pytest.raises(REFUSALS, match="MPS has no float64"):
        check_float64(torch.device("mps"), SimpleNamespace(deterministic=True, precision="fp32"))


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(REFUSALS, match="--precision fp16"):
        check_devices(torch.device("cuda", 0), "auto", "bf16", None)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")
def test_without_an_accelerator_auto_says_so_once_and_cuda_is_refused(start):
    assert start(2, device="auto", epochs=1).succeeded().count("Training on the CPU (") == 1
    assert start(2, device="cuda", out="cuda").failed().count("--device cuda cannot be used") == 1


def test_any_batch_moves_whole_and_logged_values_follow_the_loss():
    meta, ones = torch.device("meta"), torch.ones(2, 1)
    sample = make_dataclass("Sample", ["tensors", "name"])([ones], "text")
    moved = train.copy_to(meta, {"sample": sample, "packed": pack_sequence([ones]), "graph": Data(x=ones)})
    assert moved["sample"].tensors[0].is_meta and moved["packed"].data.is_meta and moved["graph"].x.is_meta
    assert moved["sample"].name == "text" and moved["packed"].batch_sizes.is_cpu
    sums = train.Sums()
    sums.add(train.sums_of({"loss": ones.to(meta), "count": torch.tensor(3)}, 2))
    assert sums["loss"][0].is_meta and sums["count"][0] == 6
