"""A replay algorithm from nothing: soft Q-learning for a Discrete action (Haarnoja et al., 2017, arXiv:1702.08165)."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

import rl_lightning as rl


class Boltzmann(rl.Policy):
    """Takes each action with a probability in proportion to exp(Q / temperature)."""

    def __init__(self, spaces, temperature):
        super().__init__(spaces)
        encoder = rl.ObservationEncoder(spaces, hidden_sizes=[64, 64])
        self.q = nn.Sequential(encoder, nn.Linear(encoder.size, spaces.action.sizes[0]))
        self.temperature = temperature

    def logits(self, values, rows):
        logits = values / self.temperature
        return logits.masked_fill(~rows["action_mask"], -torch.inf) if "action_mask" in rows else logits

    def decide(self, observation, memory, deterministic):
        logits = self.logits(self.q(observation), observation)
        choice = logits.argmax(-1, keepdim=True) if deterministic else logits.softmax(-1).multinomial(1)
        return choice.float(), memory


class SoftQ(rl.Algorithm):
    def __init__(self, temperature: float = 0.1, tau: float = 0.02, lr: float = 1e-3, **kwargs):
        super().__init__(lr=lr, **kwargs)
        self.temperature, self.tau = temperature, tau

    def build(self, spaces):
        if spaces.action.size != 1 or spaces.action.num_continuous:
            raise rl.ConfigError("SoftQ chooses one Discrete action.")
        self.policy = Boltzmann(spaces, self.temperature)
        self.target = rl.target_copy(self.policy.q)

    def experience(self):
        return rl.Replay(
            rl.Window(4),  # Three steps, and the state that they lead to.
            batch_size=128,
            round_steps=16,
            replay_ratio=0.25,
            warmup_steps=256,
            default_buffer=lambda: rl.ReplayBuffer(capacity=100_000),
        )

    def learn(self, round):
        for batch in round:
            round.write_back(batch, priority=self.updates["total"](batch)["td_error"])
            rl.follow(self.target, self.policy.q, self.tau)

    def loss(self, batch):
        now, last = rl.at(batch, 0), rl.at(batch, -1)
        soft_value = self.temperature * self.policy.logits(self.target(last), last).logsumexp(-1)
        target = rl.n_step_return(batch["reward"], batch["terminated"], batch["valid"], soft_value, self.gamma)
        value = self.policy.q(now).gather(-1, now["action"].long()).squeeze(-1)
        loss = rl.weighted_mean(F.huber_loss(value, target, reduction="none"), batch)
        return loss, {"td_error": (value - target).abs(), "train/q": value.mean()}


def main(total_steps=20_000):
    L.seed_everything(0)
    model, data = SoftQ(), rl.EnvDataModule("CartPole-v1", num_envs=4, total_steps=total_steps)
    trainer = rl.make_trainer()
    trainer.fit(model, data)
    return trainer.test(model, data, ckpt_path="best")[0]["test/return"]


if __name__ == "__main__":
    main()
