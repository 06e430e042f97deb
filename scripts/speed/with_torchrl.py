"""The works in TorchRL: its collector, buffers, losses and estimators, eager, in the loop that its manual teaches."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import torch
from speed.works import BUFFER_CAPACITY, DQN_TARGET_UPDATE_STEPS, WARMUP_STEPS, Work
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives.value import GAE

SEEN = ["observation"]


class Pixels(nn.Module):
    """The Nature CNN, on bytes [..., 4, 84, 84]."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = modules.ConvNet(
            4, num_cells=[32, 64, 64], kernel_sizes=[8, 4, 3], strides=[4, 2, 1], activation_class=nn.ReLU
        )
        self.linear = nn.Linear(3136, 512)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.linear(self.convolutions(frames / 255)).relu()


def train(work: Work, make_env: Callable[[], gym.Env], seed: int, device: str) -> None:
    def wrapped() -> Any:
        bare = gym.wrappers.FrameStackObservation(make_env(), 4) if work.is_atari else make_env()
        env = envs.GymWrapper(bare, categorical_action_encoding=True, from_pixels=False)
        return envs.TransformedEnv(env, envs.DoubleToFloat()) if bare.observation_space.dtype == "float64" else env

    torch.manual_seed(seed)
    env = wrapped() if work.num_envs == 1 else envs.SerialEnv(work.num_envs, wrapped)
    env.set_seed(seed)
    {"dqn": dqn, "sac": sac}.get(work.algorithm, actor_critic)(work, env, device)


def mlp(work: Work, inputs: int, outputs: int, activation: type[nn.Module]) -> nn.Module:
    return modules.MLP(inputs, outputs, num_cells=[work.width] * 2, activation_class=activation)


def rounds(work: Work, env: Any, policy: nn.Module, device: str, **settings: Any) -> Iterator[Any]:
    steps = {"frames_per_batch": work.steps_per_round, "total_frames": work.total_steps}
    return iter(Collector(env, policy, policy_device=device, **steps, **settings))


def minimise(losses: Any, optimizer: torch.optim.Optimizer, max_norm: float | None) -> None:
    optimizer.zero_grad()
    sum(value for name, value in losses.items() if name.startswith("loss")).backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def actor_critic(work: Work, env: Any, device: str) -> None:
    inputs, spec = env.observation_spec["observation"].shape[-1], env.action_spec
    is_discrete = not spec.dtype.is_floating_point
    outputs = int(spec.space.n) if is_discrete else spec.shape[-1]
    seen = ["features"] if work.is_atari else SEEN
    actor, critic = (nn.Linear(512, n) if work.is_atari else mlp(work, inputs, n, nn.Tanh) for n in (outputs, 1))
    keys, distribution = (["logits"], torch.distributions.Categorical)
    if not is_discrete:
        keys, distribution = ["loc", "scale"], modules.IndependentNormal
        actor = nn.Sequential(actor, AddStateIndependentNormalScale(outputs))
    policy = modules.ProbabilisticActor(
        TensorDictModule(actor, seen, keys), in_keys=keys, distribution_class=distribution, return_log_prob=True
    )
    value = modules.ValueOperator(critic, seen)
    heads = policy, value
    if work.is_atari:
        both = modules.ActorValueOperator(TensorDictModule(Pixels(), SEEN, seen), policy, value).to(device)
        policy, value = both.get_policy_operator(), both.get_value_operator()
        heads = policy, both.get_value_head()
    is_ppo, weights = work.algorithm == "ppo", {"entropy_coeff": 0.0, "critic_coeff": 0.5, "loss_critic_type": "l2"}
    loss = objectives.ClipPPOLoss(*heads, normalize_advantage=True, **weights) if is_ppo else None
    loss = (loss or objectives.A2CLoss(*heads, **weights)).to(device)
    estimate = GAE(gamma=0.99, lmbda=0.95 if is_ppo else 1.0, value_network=value, shifted=True, device=device)
    optimizer = (torch.optim.Adam if is_ppo else torch.optim.RMSprop)(loss.parameters(), work.lr, eps=1e-5)
    for rollout in rounds(work, env, policy, device):
        with torch.no_grad():
            rows = estimate(rollout.to(device)).reshape(-1)
        for _ in range(work.updates):
            for chosen in torch.randperm(len(rows)).split(work.batch_size):
                minimise(loss(rows[chosen]), optimizer, 0.5)


def replayed(work: Work, env: Any, policy: nn.Module, device: str) -> Iterator[Any]:
    buffer = ReplayBuffer(storage=LazyTensorStorage(BUFFER_CAPACITY), batch_size=work.batch_size)
    for rows in rounds(work, env, policy, device, init_random_frames=WARMUP_STEPS):
        buffer.extend(rows.select("observation", "action", "next"))
        for _ in range(work.updates * (len(buffer) >= WARMUP_STEPS)):
            yield buffer.sample().to(device)


def dqn(work: Work, env: Any, device: str) -> None:
    spec, inputs = env.action_spec_unbatched, env.observation_spec["observation"].shape[-1]
    greedy = modules.QValueActor(mlp(work, inputs, int(spec.space.n), nn.ReLU), spec=spec).to(device)
    exploring = modules.EGreedyModule(spec, 1.0, 0.05, work.total_steps // 10, device=device)
    loss = objectives.DQNLoss(greedy, loss_function="smooth_l1", action_space=spec)
    loss.make_value_estimator(gamma=0.99)
    target = objectives.HardUpdate(loss, value_network_update_interval=DQN_TARGET_UPDATE_STEPS // work.steps_per_round)
    optimizer = torch.optim.Adam(loss.parameters(), work.lr)
    for batch in replayed(work, env, TensorDictSequential(greedy, exploring), device):
        minimise(loss(batch), optimizer, 10)
        exploring.step(work.steps_per_round)
        target.step()


def sac(work: Work, env: Any, device: str) -> None:
    spec, inputs = env.action_spec, env.observation_spec["observation"].shape[-1]
    network = nn.Sequential(mlp(work, inputs, 2 * spec.shape[-1], nn.ReLU), NormalParamExtractor())
    policy = modules.ProbabilisticActor(
        TensorDictModule(network, SEEN, ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": spec.low.to(device), "high": spec.high.to(device)},
    )
    critic = modules.ValueOperator(mlp(work, inputs + spec.shape[-1], 1, nn.ReLU), [*SEEN, "action"])
    loss = objectives.SACLoss(policy.to(device), critic.to(device), loss_function="l2")
    loss.make_value_estimator(gamma=0.99)
    target, optimizer = objectives.SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), work.lr)
    for batch in replayed(work, env, policy, device):
        minimise(loss(batch), optimizer, None)
        target.step()
