"""Monotonic value factorisation for cooperative teams (Rashid et al., 2018, arXiv:1803.11485)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_lightning import checks
from rl_lightning.algorithms.arguments import idle_epsilon, idle_if
from rl_lightning.algorithms.off_policy import OffPolicyAlgorithm, advice_on_copies, weighted_mean
from rl_lightning.algorithms.schedules import epsilon_schedule
from rl_lightning.data.buffers import ReplayBuffer
from rl_lightning.data.layout import Replay, Window
from rl_lightning.data.rounds import Round
from rl_lightning.envs.spaces import Spaces
from rl_lightning.errors import ConfigError
from rl_lightning.networks.distributions import masked
from rl_lightning.networks.encoders import Tensors
from rl_lightning.networks.factored import AgentNetwork, FactoredQ
from rl_lightning.networks.mixers import MonotonicMixer, SumMixer
from rl_lightning.networks.targets import follow, target_copy
from rl_lightning.networks.weighing import activation_bytes, input_bytes
from rl_lightning.objectives.losses import masked_mean
from rl_lightning.objectives.returns import lambda_return
from rl_lightning.policies.model_free import RecurrentAgentsPolicy


class QMIX(OffPolicyAlgorithm):
    """Q-learning of a team's value from whole episodes, for agents with one Discrete action each.

    Args:
        lr: Learning rate.
        batch_size: Episodes in an update.
        replay_ratio: Updates per step. The paper's one update per episode is 1 / the episodes' length.
        round_steps: Steps to collect before making their updates, rounded up to one step of every env.
        hidden_sizes: Widths of the agents' MLP. Their GRU has the last.
        warmup_steps: Steps of random actions before the first update.
        mixer: `monotonic`, or `vdn` for a plain sum.
        mixer_size: The monotonic mixer's width.
        optimizer: `rmsprop` as in the paper, or `adam`.
        td_lambda: Above 0, targets are λ-returns.
        double: The online network picks the actions that the target network values.
        target_update_every: Steps between copies to the target network.
        epsilon_start: Each agent's chance of a random action at first.
        epsilon_end: The chance of a random action in the end.
        epsilon_fraction: The share of `total_steps` over which it falls.
        max_episode_steps: Pad every batch to this many steps, as compiling needs. By default, to its longest episode.
        max_grad_norm: Scale gradients down to this norm.
        compile: `true` compiles the update through every step of `max_episode_steps`, which takes seconds for each.
    """

    policy: RecurrentAgentsPolicy
    live_arguments = OffPolicyAlgorithm.live_arguments | {"td_lambda", "target_update_every"}
    target: FactoredQ

    def __init__(
        self,
        *,
        lr: float = 5e-4,
        batch_size: int = 32,
        replay_ratio: float = 0.02,
        round_steps: int = 50,
        hidden_sizes: Sequence[int] = (64,),
        warmup_steps: int = 1000,
        mixer: Literal["monotonic", "vdn"] = "monotonic",
        mixer_size: int = 32,
        optimizer: Literal["rmsprop", "adam"] = "rmsprop",
        td_lambda: float = 0.0,
        double: bool = True,
        target_update_every: int = 10_000,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.05,
        epsilon_fraction: float = 0.05,
        max_episode_steps: int | None = None,
        max_grad_norm: float | None = 10.0,
        compile: bool | Literal["auto"] = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            lr=lr,
            batch_size=batch_size,
            replay_ratio=replay_ratio,
            round_steps=round_steps,
            hidden_sizes=hidden_sizes,
            warmup_steps=warmup_steps,
            max_grad_norm=max_grad_norm,
            compile=compile,
            **kwargs,
        )
        self.mixer = checks.one_of("mixer", mixer, ("monotonic", "vdn"))
        self.mixer_size = checks.count("mixer_size", mixer_size, maximum=checks.MAX_LAYER_WIDTH)
        self.optimizer_name = checks.one_of("optimizer", optimizer, ("rmsprop", "adam"))
        self.td_lambda, self.double_q = checks.fraction("td_lambda", td_lambda), double
        self.target_update_every = checks.count("target_update_every", target_update_every)
        self.epsilon = epsilon_schedule(epsilon_start, epsilon_end, epsilon_fraction)
        self._rows = None if max_episode_steps is None else checks.count("max_episode_steps", max_episode_steps) + 1
        if compile is True and not self._rows:
            raise ConfigError("Compiling needs batches of one shape. Set max_episode_steps, or compile to auto.")

    def experience(self) -> Replay:
        buffer = partial(ReplayBuffer, capacity=250_000, storage_unit="episodes")
        return self.replay(Window(self._rows), default_buffer=buffer, whole_episodes=True)

    def build(self, spaces: Spaces) -> None:
        if spaces.team is None:
            raise ConfigError(
                f"{type(self).__name__} needs several agents: a PettingZoo parallel env, or Tuple spaces with "
                "--data.multi_agent true. For one agent, use DQN."
            )
        if len(spaces.team.sizes) != 1 or spaces.team.num_continuous:
            raise ConfigError(f"{type(self).__name__} needs one Discrete action per agent. Use PPO, which takes any.")
        self.build_networks(spaces, len(spaces.team))
        self.policy = RecurrentAgentsPolicy(spaces, self.online.agent, self.epsilon)

    def build_networks(self, spaces: Spaces, num_agents: int) -> None:
        is_sum = self.mixer == "vdn"
        mixer = SumMixer() if is_sum else MonotonicMixer(num_agents, spaces.global_state_size, self.mixer_size)
        self.online = FactoredQ(AgentNetwork(spaces.agent, self.hidden_sizes, **self.encoder_arguments), mixer)
        self.target = target_copy(self.online)

    def idle_arguments(self) -> dict[str, str]:
        own = idle_epsilon(self.epsilon) | idle_if(self.mixer == "vdn", "with the vdn mixer", "mixer_size")
        return super().idle_arguments() | own

    def batch_bytes(self, experience: Any, num_envs: int) -> int:
        spaces = self.policy.spaces
        agents = spaces.agent_axes[0] * (input_bytes(spaces.agent) + activation_bytes(self.online.agent))
        return experience.batch_size * (self._rows or 2) * (agents + activation_bytes(self.online.mixer))

    def configure_optimizers(self) -> Any:
        return self.adam(self) if self.optimizer_name == "adam" else self.rmsprop(self)

    def compiling_pays(self, rows: int) -> bool:
        """Compiling is too slow for `auto` to choose it."""
        return False

    def update_target(self) -> None:
        follow(self.target, self.online)

    def advice(self) -> str:
        return advice_on_copies(self.steps, self.target_update_every)

    def learn(self, round: Round) -> None:
        if round.crosses(self.target_update_every):
            self.update_target()
        for batch in round:
            round.write_back(batch, priority=self.updates["total"](self.with_previous_actions(batch))["td_error"])

    def with_previous_actions(self, batch: Tensors) -> Tensors:
        taken = F.one_hot(batch["action"][:, :-1, :, 0].long(), self.online.agent.num_actions)
        previous = F.pad(taken * batch["alive"][:, :-1, :, None], (0, 0, 0, 0, 1, 0))
        return batch | {"previous_action": previous.to(batch["reward"].dtype)}

    @torch.no_grad()
    def targets(self, batch: Tensors, online_greedy: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's TD(λ) target, and the target network's value of the greedy actions there: both [batch, time]."""
        utilities, _ = self.target.agent(batch)
        best = online_greedy if self.double_q else masked(utilities, batch.get("action_mask")).argmax(-1)
        value = self.target.mix(utilities, best, batch)
        flags = batch["terminated"], batch["valid"]
        return lambda_return(batch["reward"], value, *flags, self.gamma, self.td_lambda), value

    def loss(self, batch: Tensors) -> tuple[Tensor, Tensors]:
        """(Q_tot(s, u) − y)², averaged over the steps of episodes [batch, time, agents]."""
        online = self.online(batch, action=batch["action"][..., 0].long())
        target, _ = self.targets(batch, online.greedy_action)
        error = online.total_q - target
        return self.mean_over_steps(error.square(), batch), self.metrics(online.total_q, error, batch)

    @staticmethod
    def mean_over_steps(losses: Tensor, batch: Tensors) -> Tensor:
        valid = batch["valid"]
        return weighted_mean(torch.where(valid, losses, 0).sum(1), batch) * len(valid) / valid.sum()

    def metrics(self, total_q: Tensor, error: Tensor, batch: Tensors) -> Tensors:
        valid = batch["valid"]
        return {
            "td_error": torch.where(valid, error.abs(), 0).sum(1) / valid.sum(1),
            "train/q": masked_mean(total_q, valid),
            "train/epsilon": self.epsilon(),
        }
