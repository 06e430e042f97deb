"""SAC whose critics minimise a Huber loss, so that a rare, large error moves them less."""

import lightning as L
import torch.nn.functional as F

from rl_lightning import SAC, EnvDataModule, at, make_trainer, weighted_mean


class RobustSAC(SAC):
    def __init__(self, huber_delta: float = 10.0, **kwargs):
        super().__init__(**kwargs)
        self.huber_delta = huber_delta

    def critic_loss(self, batch):
        now = at(batch, 0)
        values = self.critic(now, now["action"])  # [critics, batch]
        targets = self.critic_target(batch).expand_as(values)
        losses = F.huber_loss(values, targets, reduction="none", delta=self.huber_delta)
        # `td_error` [batch] sets the priorities, if the buffer has them.
        metrics = {"td_error": (values - targets).abs().mean(0), "train/q": values.mean()}
        return weighted_mean(losses.sum(0), batch), metrics


def main(total_steps=10_000):
    L.seed_everything(0)
    model = RobustSAC(lr=1e-3, hidden_sizes=[64, 64], batch_size=128)
    data = EnvDataModule("Pendulum-v1", total_steps=total_steps)
    trainer = make_trainer()
    trainer.fit(model, data)
    return trainer.test(model, data, ckpt_path="best")[0]["test/return"]


if __name__ == "__main__":
    main()
