"""How the ranks were started, and which GPUs they use."""

from __future__ import annotations

import linecache
import re

from ddp_smoke.observer.checks import joining
from ddp_smoke.observer.checks.lazy import lazy_layer
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding


def seen(run: Run, kind: str) -> list[Event]:
    return [event for process in run.processes.values() for event in process.of(kind)]


def own_gpu(at: str, started: Event) -> str:
    """The lines that give each rank its own GPU, with the name that the user's line has for the device."""
    path, _, number = at.rpartition(":")
    match = re.search(r"(?:\.to\(|device=)([\w.]*device)\b", linecache.getline(path, int(number or 0)))
    device = match[1] if match else "device"
    index = 'int(os.environ["LOCAL_RANK"])' if started.torchrun else "torch.distributed.get_rank()"
    return (
        "# Right after init_process_group. Use this device wherever the script names a GPU:\n"
        f'{device} = torch.device("cuda", {index})\ntorch.cuda.set_device({device})'
    )


def too_few_gpus(gpus: Event, started: Event, processes: int) -> str:
    """The fix if there are more processes than GPUs."""
    if gpus.count >= processes:
        return ""
    if gpus.listed is not False:
        return f"# Do not set CUDA_VISIBLE_DEVICES, or list {processes} GPUs in it, the same in every rank."
    if started.torchrun:
        return joining.command_for(started, f"torchrun --nproc_per_node={gpus.count}")
    return "world_size = torch.cuda.device_count()  # for the number of processes, and for init_process_group"


def no_such_gpu(run: Run) -> Finding | None:
    failed = [each for each in run.processes.values() if not each.of("step")]  # the others caught the error
    event = min((event for each in failed for event in each.of("no_such_gpu")), key=lambda x: x.index, default=None)
    if not event:
        return None
    cause = "" if event.listed is False else f", since CUDA_VISIBLE_DEVICES is {event.listed!r}"
    text = (
        f"GPU {event.index} does not exist: the process sees {event.count} GPU(s), numbered from 0{cause}.\n"
        'On GPUs it stops with "CUDA error: invalid device ordinal".'
    )
    processes = event.spawn["count"] if event.spawn else event.torchrun
    return Finding("FAIL", text, (event.at,), too_few_gpus(event, event, processes) or own_gpu(event.at, event))


def homes(rank: Process) -> dict[str, str]:
    """The GPUs of a rank's model, each with the line that put it there. Failing that, the only GPU it trained on."""
    if models := {gpu: at for event in rank.of("model_placed") for gpu, at in event.gpus.items()}:
        return models
    used = {event.gpu: event.at for event in rank.of("placed")}
    return used if len(used) == 1 and rank.of("step") else {}


def shared_gpu(ranks: list[Process]) -> Finding | None:
    owners: dict[str, int | None] = {}
    for rank in ranks:
        for gpu, at in homes(rank).items():
            if owners.setdefault(gpu, rank.rank) == rank.rank:
                continue
            started = rank.of("joining")[-1]
            fix = too_few_gpus(rank.of("placed")[-1], started, len(ranks)) or own_gpu(at, started)
            text = f"Ranks {owners[gpu]} and {rank.rank} both train on GPU {gpu}.\n"
            if started.is_nccl:
                return Finding("FAIL", text + 'On GPUs NCCL stops with "Duplicate GPU detected", or hangs.', (at,), fix)
            return Finding("note", text + "gloo allows that, but they share its memory and its time.", (at,), fix)
    for rank in filter(homes, ranks):
        for event in rank.of("placed"):
            if owners.get(event.gpu, rank.rank) != rank.rank:
                text = (
                    f"Rank {rank.rank} also uses GPU {event.gpu}, which is rank {owners[event.gpu]}'s.\n"
                    "On GPUs that takes memory there, and fails if such a tensor meets the rank's own model."
                )
                return Finding("note", text, (event.at,), own_gpu(event.at, rank.of("joining")[-1]))
    if len(ranks) > 1 and all(map(homes, ranks)):
        return Finding("ok", f"{len(ranks)} ranks joined, each on its own GPU")
    return None


def one_node(event: Event) -> Finding:
    return Finding(
        "note", f"The command is for {event.nodes} nodes. It ran as one, with {event.processes} process(es)."
    )


def is_certain(run: Run) -> bool:
    return bool(joining.spawn_under_torchrun(run) or seen(run, "never_joins")) or joining.is_stuck(run)


def check(run: Run) -> list[Finding]:
    if cause := joining.spawn_under_torchrun(run) or no_such_gpu(run) or joining.never_joins(run):
        return [cause]
    found = [one_node(event) for event in seen(run, "torchrun")[:1] if event.nodes > 1]
    found += filter(None, [shared_gpu(run.ranks)])
    return found + [lazy_layer(event) for event in seen(run, "lazy")[:1]]
