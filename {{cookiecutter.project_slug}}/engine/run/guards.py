"""Guards: what a run would otherwise assume of its model and optimizers, at the start and as they change."""

from __future__ import annotations

from itertools import compress

from torch import nn
from torch.optim import Adam, AdamW

from engine.base.errors import UserError, listed
from engine.base.private import BatchNorm
from engine.launch.world import World
from engine.model.buffers import Buffers
from engine.model.modes import enter_training_mode, is_frozen
from engine.model.optimizers import parameters_of
from engine.model.sync_batchnorm import SharedBatchNorm
from engine.model.weights import differing_between_ranks
from engine.run.state import Flags, RunState
from engine.settings.values import Settings


def local_buffers_error(names: list[str]) -> UserError:
    return UserError(
        f"The forward pass updates {listed(names)} from the samples that it sees, so the result depends on the ranks. "
        "Such memory cannot be shared: train on one process with no --micro-batch-size, sum its updates over the "
        "ranks, or make it a cache with persistent=False. Or pass --allow-local, and each step keeps rank 0's."
    )


class Guards:
    def __init__(self, state: RunState, kept_in_eval: dict[str, nn.Module], config: Settings, world: World) -> None:
        self.state, self.config, self.world = state, config, world
        self.optimized = {id(p) for optimizer in state.optimizers.values() for p in parameters_of(optimizer)}
        self.statistics = Buffers(state.models, others=False)
        self.other_buffers = Buffers(state.models, statistics=False)
        self.frozen_parts = [part for part in kept_in_eval.values() if is_frozen(part)]
        self.trains = state.flags().trains

    def check_start(self) -> None:
        state, config = self.state, self.config
        if self.optimized - set(map(id, state.parameters.values())):
            raise UserError(
                "The optimizer holds parameters that are not in the model, so they would be neither shared between "
                "ranks nor saved. Put their module, such as a loss with weights, in the model."
            )
        named = state.model.named_parameters()
        if idle := [name for name, p in named if p.requires_grad and id(p) not in self.optimized]:
            self.world.say(f"No optimizer holds these parameters, so they will not change: {listed(idle)}")
        sparse = {id(module.weight) for module in sparse_embeddings(state.model) if module.weight.requires_grad}
        for optimizer in state.optimizers.values():
            if type(optimizer) in (Adam, AdamW) and sparse & set(map(id, parameters_of(optimizer))):
                raise UserError(
                    f"{type(optimizer).__name__} takes no sparse gradients. Pass --optimizer sgd, give the embeddings "
                    "to a SparseAdam in build_optimizer, or make them with sparse=False."
                )
        norms = [module for module in state.model.modules() if isinstance(module, BatchNorm) and module.training]
        are_shared = all(isinstance(module, SharedBatchNorm) for module in norms)
        seen = config.micro_batch_size * (self.world.size if are_shared else 1)
        if norms and seen < config.batch_size:
            self.world.say(
                f"BatchNorm sees {seen} samples of each batch of {config.batch_size}, so results depend on that. "
                "See --sync-batchnorm and --micro-batch-size."
            )

    def follow_thaws(self, flags: Flags) -> bool:
        """Return whether the parameters that train have changed."""
        if flags.trains == self.trains:
            return False
        has_thawed = [now and not before for now, before in zip(flags.trains, self.trains, strict=True)]
        thawed = compress(self.state.parameters.items(), has_thawed)
        if idle := [name for name, parameter in thawed if id(parameter) not in self.optimized]:
            raise UserError(f"{listed(idle)} thawed, but no optimizer holds it. Give build_optimizer frozen ones too.")
        for part in self.frozen_parts:
            if not is_frozen(part):
                enter_training_mode(part)
        self.frozen_parts = list(filter(is_frozen, self.frozen_parts))
        self.trains = flags.trains
        return True

    def check_replicas(self) -> None:
        """A collective."""
        state = self.state
        if new := [name for name, p in state.models.named_parameters() if state.parameters.get(name) is not p]:
            raise UserError(
                f"{listed(new)} was made or replaced after the start, so nothing trains it. Use build_model."
            )
        buffers = self.other_buffers.current()
        names = differing_between_ranks({**state.parameters, **buffers}, self.world)
        if weights := [name for name in names if name not in buffers]:
            raise UserError(
                f"The replicas differ in {listed(weights)}: something changes weights on each rank in its own way, "
                "such as an Embedding's max_norm or an update inside step. Do that in before_step(model, context)."
            )
        if names:
            raise local_buffers_error(names)


def sparse_embeddings(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]
