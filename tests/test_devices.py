"""Choosing a device is a pure function of what torch and the environment report."""

from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Data

from engine.base.errors import UserError, cure_for
from engine.base.walk import to_device
from engine.launch.devices import (
    Member,
    check_precision,
    choose_device,
    hides_devices_from_neighbours,
    obstacle,
    probe_hardware,
    tune_process,
)
from engine.scoring.outputs import added_up, logged_figures, loss_figure

NVIDIA = {"accelerator": "cuda", "count": 4, "backend": "nccl"}
ONE_EACH = NVIDIA | {"count": 1, "visible": "CUDA_VISIBLE_DEVICES=0", "local_rank": 0}
MAC = {"accelerator": "mps", "count": 1}
NO_DRIVER = {"accelerator": "cuda"}


def devices(wanted, *machines):
    members = [Member(rank, len(machines), **{"host": "a", **machine}) for rank, machine in enumerate(machines)]
    return [str(choose_device(wanted, member, members)) for member in members]


@pytest.mark.parametrize(
    "wanted, machines, expected",
    [
        ("auto", [{}, {}], "cpu cpu"),
        ("auto", [NO_DRIVER] * 2, "cpu cpu"),
        ("cpu", [NVIDIA] * 5, "cpu cpu cpu cpu cpu"),
        ("auto", [NVIDIA] * 2 + [NVIDIA | {"host": "b"}] * 2, "cuda:0 cuda:1 cuda:0 cuda:1"),
        ("cuda", [NVIDIA | {"local_rank": 3}, NVIDIA | {"local_rank": 1}], "cuda:3 cuda:1"),
        ("auto", [NVIDIA | {"visible": "HIP_VISIBLE_DEVICES=4,5,6,7"}] * 2, "cuda:0 cuda:1"),  # ROCm and Hygon DCU
        ("auto", [{"accelerator": "xpu", "count": 2, "backend": "xccl"}] * 2, "xpu:0 xpu:1"),
        ("auto", [ONE_EACH | {"first_id": "x"}, ONE_EACH | {"first_id": "y", "local_rank": 1}], "cuda:0 cuda:0"),
        ("auto", [ONE_EACH, ONE_EACH | {"visible": "CUDA_VISIBLE_DEVICES=1"}], "cuda:0 cuda:0"),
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
    assert devices(wanted, *machines) == expected.split()


@pytest.mark.parametrize(
    "wanted, machines, message",
    [
        (
            "auto",
            [NVIDIA | {"count": 2, "visible": "CUDA_VISIBLE_DEVICES=2,3"}] * 3,
            r"has 2 \(CUDA_VISIBLE_DEVICES=2,3\).*--nproc-per-node 2",
        ),
        ("auto", [ONE_EACH, ONE_EACH | {"local_rank": 1}], "2 rank.* has 1 .*--nproc-per-node 1"),
        ("auto", [NVIDIA | {"local_rank": 4}], r"devices \[4\], but it has 4"),
        ("cuda:1", [NVIDIA], "--device cuda, .*CUDA_VISIBLE_DEVICES=1"),
        ("cuda", [{}], "this build of torch finds no accelerator.*--device cpu"),
        ("cuda", [NO_DRIVER | {"visible": "CUDA_VISIBLE_DEVICES="}], "driver .* CUDA_VISIBLE_DEVICES= hides them"),
        ("gpu", [NVIDIA], "this torch offers cuda"),
        ("mps", [MAC, MAC], "no backend for several ranks on mps"),
        ("auto", [NVIDIA, NO_DRIVER | {"host": "b"}], "rank 0 on a has cuda; rank 1 on b has cpu .*driver"),
    ],
)
def test_each_impossible_choice_is_explained(wanted, machines, message):
    with pytest.raises(UserError, match=message):
        devices(wanted, *machines)


def test_a_vendor_gpu_is_used_because_torch_offers_it(monkeypatch):
    """A Hygon DCU: torch answers cuda, with no NVIDIA name, tool or torch.version.cuda anywhere."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(name="Z100L"))
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: True)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    me = Member(1, 2, "dcu", local_rank=1)
    probe_hardware(me)
    assert (obstacle(me), me.backend, choose_device("auto", me, [me])) == ("", "nccl", torch.device("cuda", 1))
    assert "HIP_VISIBLE_DEVICES=0,1" in me.visible


def test_one_gpu_a_task_is_recognised_so_that_its_cure_can_be_given():
    def isolated(*machines):
        return hides_devices_from_neighbours([Member(rank, 2, "a", **machine) for rank, machine in enumerate(machines)])

    assert isolated(ONE_EACH, ONE_EACH) and not isolated(ONE_EACH) and not isolated(NVIDIA, NVIDIA)
    assert "--gpus-per-node" in cure_for(RuntimeError("NCCL error: unhandled cuda error, invalid device ordinal"))


@pytest.mark.parametrize("own_cores, threads", [(True, 8), (False, 1)])
def test_threads_are_divided_only_among_ranks_that_share_their_cores(monkeypatch, own_cores, threads):
    members, chosen = [Member(rank, 8, "a", cores=rank * own_cores) for rank in range(8)], []
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    tune_process(torch.device("cuda", 0), members, members[0])
    assert chosen == [threads]


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(UserError, match="--precision fp16"):
        check_precision("bf16", torch.device("cuda", 0))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has an accelerator")
def test_without_an_accelerator_auto_says_so_once_and_cuda_is_refused(start):
    assert start(2, device="auto", epochs=1).succeeded().count("2 rank(s) on cpu over gloo (") == 1
    assert start(2, device="cuda", out="cuda").failed().count("--device cuda cannot be used") == 1


def test_any_batch_moves_whole_and_logged_values_follow_the_loss():
    meta, ones = torch.device("meta"), torch.ones(2, 1)
    sample = make_dataclass("Sample", ["tensors", "name"])([ones], "text")
    moved = to_device({"sample": sample, "packed": pack_sequence([ones]), "graph": Data(x=ones)}, meta)
    assert moved["sample"].tensors[0].is_meta and moved["packed"].data.is_meta and moved["graph"].x.is_meta
    assert moved["sample"].name == "text" and moved["packed"].batch_sizes.is_cpu
    outputs = {"loss": ones.to(meta), "count": torch.tensor(3)}
    assert added_up([loss_figure(outputs), *logged_figures(outputs, 2)], ["loss", "count"], meta).is_meta
