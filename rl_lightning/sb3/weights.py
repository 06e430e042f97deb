"""Their weights as ours. Differences of order and of units go into the first and the last layer."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_lightning.envs.actions import ActionCodec
from rl_lightning.networks.encoders import ObservationEncoder
from rl_lightning.networks.layers import EnsembleLinear
from rl_lightning.networks.sde import StateDependentHead
from rl_lightning.sb3.archive import Archive
from rl_lightning.sb3.spaces import Input

# A weight [outputs, inputs, ...] and its bias.
Layer = tuple[Tensor, Tensor]
# Turns a weight [outputs, inputs] on their encoded observation into one on ours.
Reorder = Callable[[Tensor], Tensor]

# Where each network's extractor and layers are. Before version 1.8, actor and critic could share their first layers.
_ON_POLICY: dict[str, tuple[str, ...]] = {
    "actor": ("pi_features_extractor", "mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    "critic": ("vf_features_extractor", "mlp_extractor.shared_net", "mlp_extractor.value_net", "value_net"),
}
_ACTOR_CRITIC: dict[str, tuple[str, ...]] = {
    "actor": ("actor.features_extractor", "actor.latent_pi", "actor.mu"),
    "critic": ("", "critic.qf0"),
}
_PLACES: dict[str, dict[str, tuple[str, ...]]] = {
    "DQN": {"actor": ("q_net.features_extractor", "q_net.q_net")},
    "QRDQN": {"actor": ("quantile_net.features_extractor", "quantile_net.quantile_net")},
    **dict.fromkeys(("SAC", "TQC", "TD3", "DDPG"), _ACTOR_CRITIC),
}


class Weights:
    """Sizes come from the tensors, so every form of `net_arch` and every default reads alike."""

    def __init__(self, archive: Archive, inputs: list[Input]) -> None:
        self._archive, self._inputs, self._state = archive, inputs, dict(archive.weights)
        self._places = _PLACES.get(archive.algorithm, _ON_POLICY)
        for name, weight in archive.weights.items():
            for side in ("pi", "vf") if name.startswith("features_extractor.") else ():
                self._state.setdefault(f"{side}_{name}", weight)

    def architecture(self) -> dict[str, Any]:
        """The arguments that give our networks their shapes."""
        arguments: dict[str, Any] = {}
        for name, role in (("hidden_sizes", "actor"), ("critic_hidden_sizes", "critic")):
            if role in self._places:
                arguments[name] = [len(bias) for _, bias in self._layers(*self._places[role][1:])[:-1]]
        networks = [self._convolutions(self._places["actor"][0], each) for each in self._inputs]
        flattened = [
            each.key for each, own in zip(self._inputs, networks, strict=True) if each.entry.is_image > bool(own)
        ]
        if any(networks):
            arguments["image_features"] = len(next(filter(None, networks))[-1][1])
            if flattened:
                self._archive.refuse(
                    f"flattens the grid {flattened[0]} beside an image, where our encoder convolves it"
                )
        elif flattened:
            arguments["encoder"] = "mlp"
        if self._places is _ON_POLICY:
            shares = self._archive.fields["policy_kwargs"].get("share_features_extractor", True)
            arguments["share_encoder"] = shares and any(networks)
        elif "critic" in self._places:
            arguments["num_critics"] = len({name.split(".")[1] for name in self._state if name.startswith("critic.qf")})
        return arguments

    @torch.no_grad()
    def copy_to(self, model: Any) -> None:
        policy, algorithm = model.policy, self._archive.algorithm
        if algorithm in ("DQN", "QRDQN"):
            self._copy_dqn(model, "quantile_net" if model.num_quantiles else "q_net")
        elif algorithm in _PLACES:
            self._copy_actor_critic(model)
        else:
            (extractor, *actor), (critic_extractor, *critic) = _ON_POLICY.values()
            *hidden, output = self._layers(*actor)
            gaussian, actions = policy.network.actor.head.continuous, policy.spaces.action
            # With squash_output, their mean spans the bounds as ours does.
            is_scaled = bool(gaussian and gaussian.bound_mean)
            layers = [*hidden, output if is_scaled else _in_our_actions(output, actions)]
            reorder = self._fill(policy.network.actor, extractor, layers)
            self._fill(policy.network.critic, critic_extractor, self._layers(*critic))
            if gaussian:
                log_std = self._log_std("log_std", gaussian, None if hidden else reorder)
                gaussian.log_std.copy_(log_std if is_scaled else log_std - _radius(actions).log())

    def _copy_dqn(self, model: Any, name: str) -> None:
        for ours, theirs in ((model.policy.network, name), (model.target, f"{name}_target")):
            *hidden, (weight, bias) = self._layers(f"{theirs}.{name}")
            # Their outputs are [quantiles, actions], and ours [actions, quantiles].
            order = torch.arange(len(bias)).view(model.num_quantiles or 1, -1).T.flatten()
            self._fill(ours, f"{theirs}.features_extractor", [*hidden, (weight[order], bias[order])])
        model.epsilon.value.fill_(self._archive.fields.get("exploration_rate", model.epsilon.end))

    def _copy_actor_critic(self, model: Any) -> None:
        actors = {"actor": model.policy.actor, "actor_target": getattr(model, "target_actor", None)}
        for name, ours in actors.items():
            if ours is not None:
                self._copy_actor(ours, name)
        for ours, name in ((model.critic, "critic"), (model.target, "critic_target")):
            members = [self._layers(f"{name}.qf{index}") for index in range(model.num_critics)]
            self._fill(ours, f"{name}.features_extractor", *members)
        if "log_ent_coef" in self._archive.variables:
            model.log_temperature.copy_(self._archive.variables["log_ent_coef"].reshape(()))

    def _copy_actor(self, ours: nn.Sequential, name: str) -> None:
        *hidden, mean = self._layers(f"{name}.latent_pi", f"{name}.mu")
        weights, biases = zip(mean, *self._layers(f"{name}.log_std"), strict=True)
        reorder = self._fill(ours, f"{name}.features_extractor", [*hidden, (torch.cat(weights), torch.cat(biases))])
        if isinstance(head := ours[-1], StateDependentHead):
            head.log_std.copy_(self._log_std(f"{name}.log_std", head, None if hidden else reorder))

    def _log_std(self, name: str, head: Any, reorder: Reorder | None) -> Tensor:
        """`reorder` is for a head that has no hidden layer, so that gSDE's features are the inputs themselves."""
        log_std = self._state[name]
        if not isinstance(head, StateDependentHead):
            return log_std
        if self._archive.fields["policy_kwargs"].get("use_expln"):
            log_std = torch.where(log_std > 0, log_std.clamp_min(0).log1p().log1p(), log_std)
        return reorder(log_std.exp().T).T.log() if reorder else log_std

    def _fill(self, network: nn.Module, extractor: str, *members: list[Layer]) -> Reorder:
        """Fill a network's encoder, and then its other layers in order, with a list for each member of an ensemble."""
        encoder = next(module for module in network.modules() if isinstance(module, ObservationEncoder))
        places, scales, convolutional = list[int](), list[float](), list[Any]()
        for index, each in enumerate(self._inputs):
            order, scale = each.order, each.scale
            if str(index) in encoder.images:
                (weight, bias), *rest = self._convolutions(extractor, each)
                convolutional += (ours := _with_weights(encoder.images[str(index)]))
                _copy(ours, [(weight * scale, bias), *rest])
                order, scale = np.arange(len(rest[-1][1])), 1
            places += (order + len(places)).tolist()
            scales += [scale] * len(order)

        def reorder(weight: Tensor) -> Tensor:
            # A critic's action follows the observation.
            first = weight.clone()
            first[:, places] = weight[:, : len(places)] * torch.tensor(scales)
            return first

        dense = [layer for layer in _with_weights(network) if layer not in convolutional]
        for member, ((weight, bias), *rest) in enumerate(members):
            _copy(dense, [(reorder(weight), bias), *rest], member)
        return reorder

    def _convolutions(self, extractor: str, each: Input) -> list[Layer]:
        place = extractor if each.key is None else f"{extractor}.extractors.{each.key}"
        return self._layers(f"{place}.cnn", f"{place}.linear")

    def _layers(self, *places: str) -> list[Layer]:
        pattern = r"(\.\d+)?\.weight"
        names = [name for place in places for name in self._state if re.fullmatch(re.escape(place) + pattern, name)]
        return [(self._state[name], self._state[name.removesuffix("weight") + "bias"]) for name in names]


def _with_weights(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d | EnsembleLinear)]


def _copy(ours: list[Any], theirs: list[Layer], member: int = 0) -> None:
    for layer, values in zip(ours, theirs, strict=True):
        is_ensemble = isinstance(layer, EnsembleLinear)
        targets = (layer.weight[member].T, layer.bias[member, 0]) if is_ensemble else (layer.weight, layer.bias)
        for target, value in zip(targets, values, strict=True):
            if target.shape != value.shape or not value.isfinite().all():
                raise ValueError(f"a weight shaped {list(value.shape)} is not {list(target.shape)} finite numbers")
            target.copy_(value)


def _in_our_actions(output: Layer, actions: ActionCodec) -> Layer:
    weight, bias = output
    if actions.num_continuous:
        # Their mean is in the env's units, and ours spans the bounds from -1 to 1.
        return weight / _radius(actions)[:, None], (bias - torch.from_numpy(actions.centre)) / _radius(actions)
    if len(bias) < actions.mask_size:
        # A Bernoulli variable's one logit, as a pair.
        return torch.stack([-weight, weight], 1).flatten(0, 1) / 2, torch.stack([-bias, bias], 1).flatten() / 2
    return output


def _radius(actions: ActionCodec) -> Tensor:
    return torch.from_numpy(np.where(actions.radius > 0, actions.radius, 1))
