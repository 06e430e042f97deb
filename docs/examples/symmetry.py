"""PPO on a body that is the same on its left and its right (Mittal et al., 2024, arXiv:2403.04359).

The batch hook adds each step's mirror image to the rollout. The loss then trains on the images too, with the
originals' probabilities, values and advantages, and pulls the policy towards acting alike on both sides.
"""

import lightning as L

from rl_lightning import PPO, ConfigError, EnvDataModule, make_trainer


class SymmetricPPO(PPO):
    def __init__(self, augment: bool = True, mirror_coef: float = 0.0, **kwargs):
        super().__init__(**kwargs)
        self.augment, self.mirror_coef = augment, mirror_coef

    def mirror_observations(self, batch):
        """Every observation column, mirrored. Pendulum's holds the angle's cosine, its sine and its speed."""
        return {"observation": batch["observation"] * batch["observation"].new_tensor([1, -1, -1])}

    def mirror_action(self, action):
        """Actions run from -1 to 1 between their bounds."""
        return -action

    def build(self, spaces):
        if self.recurrent or spaces.normalize_observations:
            raise ConfigError("Neither a memory nor running statistics have a mirror image. Turn both off.")
        super().build(spaces)

    def transform_batch(self, rollout):
        images = self.mirror_observations(rollout) | {"action": self.mirror_action(rollout["action"])}
        return rollout | {f"mirror.{name}": column for name, column in images.items()}

    def mirror_loss(self, batch, mirrored):
        """The mean of (μ(mirror s) − mirror μ(s))², which moves only the first term."""
        actor = self.policy.network.compute_actor
        wanted = self.mirror_action(actor(batch).distribution.mode().detach())
        return (actor(mirrored).distribution.mode() - wanted).square().mean()

    def loss(self, batch):
        # The metrics, and so the KL that adapts the learning rate, are the originals'.
        loss, metrics = super().loss(batch)
        mirrored = batch | {name.removeprefix("mirror."): batch[name] for name in batch if name.startswith("mirror.")}
        if self.augment:
            image_loss, image_metrics = super().loss(mirrored)
            # So is the entropy bonus.
            image_loss += self.entropy_coef * (image_metrics["train/entropy"] - metrics["train/entropy"])
            loss = (loss + image_loss) / 2
        error = self.mirror_loss(batch, mirrored)
        return loss + self.mirror_coef * error, metrics | {"loss/mirror": error}


def main(seed=0, total_steps=100_000):
    L.seed_everything(seed)
    model = SymmetricPPO(mirror_coef=0.5, lr=1e-3, gamma=0.9, rollout_steps=256, batch_size=256)
    data = EnvDataModule("Pendulum-v1", num_envs=4, total_steps=total_steps, normalize_observations=False)
    trainer = make_trainer()
    trainer.fit(model, data)
    return trainer.test(model, data, ckpt_path="best")[0]["test/return"]


if __name__ == "__main__":
    main()
