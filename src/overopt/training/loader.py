"""Models as a trainer wants them: in its precision, whole or partitioned, ready to train or frozen."""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from overopt.base import ranks
from overopt.base.errors import UserError
from overopt.models.adapters import add_adapters
from overopt.models.caches import FastPath, allow, takes
from overopt.models.checkpoints import Checkpoint
from overopt.models.loading import DTYPES, device
from overopt.models.policy import Policy, load_checkpoint, load_policy
from overopt.models.reward_model import RewardModel, load_reward_model, untrained_reward_model
from overopt.models.roles import Role
from overopt.models.settings import Lora
from overopt.text.fitting import fit_for_scoring
from overopt.training.settings import Trainer


class Loader:
    """What ZeRO-3 will partition is left in its file until then."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._dtype = trainer, DTYPES[trainer.precision]
        self._trained_dtype = None if trainer.zero_stage == 3 else self._dtype
        self._partitions_frozen = trainer.zero_stage == 3 and trainer.partition_frozen
        self._frozen_dtype = None if self._partitions_frozen else self._dtype

    def whole_policy(self, role: Role, temperature: float, saved: Checkpoint | None = None) -> Policy:
        if saved:
            return load_checkpoint(saved, role, temperature, self._dtype)
        return load_policy(role, temperature, self._dtype)

    def reference(self, role: Role, temperature: float) -> Policy:
        policy = load_policy(role, temperature, self._frozen_dtype).requires_grad_(False)
        if self._partitions_frozen:  # each pass needs all ranks, and sampling in slots doesn't announce its passes
            allow(policy.model, policy.model.overopt_fast_paths - {FastPath.SLOTS})
        self._freeze(policy.model, lambda model: model(torch.zeros(1, 1, dtype=torch.long, device=device())))
        return policy

    def reward_model(self, role: Role) -> RewardModel:
        reward_model = load_reward_model(role, self._frozen_dtype)
        idle_row, _ = fit_for_scoring(role.sample_row("3"), role.encoder.context)
        self._freeze(reward_model, lambda model: model([idle_row]))
        return reward_model

    def policy_to_train(self, role: Role, temperature: float, lora: Lora, seed: int) -> tuple[Policy, Policy | None]:
        """With LoRA also the reference: the policy with its adapters off, which is whole whenever that is."""
        policy = load_policy(role, temperature, self._trained_dtype)
        self._check_trainable(policy.model, role)
        without = add_adapters(policy.model, lora, seed) if lora.rank else None
        self._save_activations(policy)
        return policy, without and Policy(without, policy.vocabulary_size, temperature)

    def reward_model_to_train(self, role: Role, lora: Lora, seed: int) -> RewardModel:
        reward_model = untrained_reward_model(role, seed, self._trained_dtype)
        self._check_trainable(reward_model.model, role)
        if lora.rank:
            add_adapters(reward_model.model, lora, seed)
            for parameter in set(reward_model.parameters()) - set(reward_model.model.base_model.parameters()):
                parameter.requires_grad_(True)  # the head
        self._save_activations(reward_model)
        return reward_model

    def _check_trainable(self, model: nn.Module, role: Role) -> None:
        if self._trainer.zero_stage == 3 and ranks.count() > 1 and not takes(model, FastPath.PADDING):
            raise UserError(
                f"trainer.zero_stage: {role.model.path} must read each row in a pass of its own, and ZeRO-3 needs as "
                "many passes on every rank. Set trainer=zero1."
            )

    def _freeze(self, model: nn.Module, idle_pass: Any) -> None:
        if self._partitions_frozen:
            from overopt.training.zero import partition_frozen

            partition_frozen(model, partial(idle_pass, model), self._trainer)

    def _save_activations(self, model: nn.Module) -> None:
        """transformers' own checkpointing works only in training mode, which would turn dropout on."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in model.modules() if self._trainer.gradient_checkpointing else ():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = MethodType(_recomputed, layer)


def _recomputed(layer: nn.Module, *inputs: Any, **named: Any) -> Any:
    forward = partial(type(layer).forward, layer, **named)
    if not torch.is_grad_enabled():
        return forward(*inputs)
    # The check compares shapes, and ZeRO-3 has emptied the weights by then.
    return checkpoint(forward, *inputs, use_reentrant=False, determinism_check="none")
