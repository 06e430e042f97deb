import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import CSVLogger

from rl_lightning import DreamerActorCritic, DreamerV3, ReplayBuffer, Window, make_trainer
from rl_lightning.networks.autoencoder import BlockProjection
from rl_lightning.networks.rssm import RSSM, State, draw
from rl_lightning.objectives.losses import balanced_kl
from rl_lightning.objectives.returns import imagined_return, lambda_return
from rl_lightning.optim.laprop import LaProp
from rl_lightning.runtime.tracking.store import Store
from tests.probes import Constant, Counter, Recall, Strict
from tests.runtime.two_ranks import results
from tests.support import DREAMER, RECORDED, batches_of, fit, quiet_trainer, score, small, small_data

LEARNS = {"lr": 4e-3, "hidden_sizes": [32], "batch_size": 8, "replay_ratio": 0.5, "recurrent_size": 32, "tau": 0.3}


def test_each_kl_trains_one_side_and_only_above_the_free_nats():
    posterior = torch.tensor([[[0.9, 0.1]] * 4, [[0.9, 0.1]] + [[0.5, 0.5]] * 3], requires_grad=True)
    prior = torch.full((2, 4, 2), 0.5, requires_grad=True)
    one = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    for loss, trained, spared in zip(
        balanced_kl(posterior, prior, 1), (prior, posterior), (posterior, prior), strict=True
    ):
        # One latent alone is below the floor, and four together are above it.
        assert loss.tolist() == pytest.approx([4 * one, 1])
        gradient, none = torch.autograd.grad(loss.sum(), (trained, spared), allow_unused=True)
        assert (gradient[0].all(), gradient[1].any(), none) == (True, False, None)


def test_imagined_returns():
    reward, value = torch.tensor([[9.0, 1, 2, 3]]), torch.tensor([[9.0, 10, 20, 30]])
    assert imagined_return(reward, torch.tensor([[9, 0.5, 1, 0]]), value, 0.5).tolist() == [
        [1 + (10 + 13.5) / 4, 13.5, 3]
    ]
    valid = torch.ones(1, 4, dtype=torch.bool)
    expected = lambda_return(reward.roll(-1), value, ~valid, valid, 0.9, 0.7)[:, :-1]
    torch.testing.assert_close(imagined_return(reward, torch.full((1, 4), 0.9), value, 0.7), expected)


def test_an_episodes_start_forgets_the_state_and_the_action():
    rssm, embeddings = RSSM(2, 3, 8, 4, 2, 3), torch.randn(1, 4, 3).expand(2, -1, -1)
    start, actions = State(torch.randn(2, 8), draw(torch.rand(2, 2, 3))), torch.randn(2, 4, 2)
    actions[1, 3] = actions[0, 3]
    first = torch.tensor([[False, False, True, False]] * 2)
    states, posteriors = rssm.observe(start, actions, embeddings, first, deterministic=True)
    assert [torch.equal(*states.features[:, time]) for time in range(4)] == [False, False, True, True]
    assert posteriors.min() >= 0.01 / 3


def test_latents_are_drawn_by_their_probabilities_and_pass_gradients_straight_through():
    probabilities = torch.tensor([0.7, 0.2, 0.1], requires_grad=True)
    samples = draw(probabilities.expand(5000, 3))
    assert samples.mean(0).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    assert torch.autograd.grad(samples[0] @ torch.arange(3.0), probabilities)[0].tolist() == [0, 1, 2]


def test_the_actor_critic_stands_alone():
    distribution, value = DreamerActorCritic(8, 6)(torch.randn(4, 8))
    assert value.tolist() == [0] * 4
    assert distribution.entropy().tolist() == pytest.approx([math.log(6)] * 4, abs=0.01)
    network = DreamerActorCritic(8, spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))]), [4])
    network.actor[-1].bias.data = torch.tensor([50.0, 0, 50, -50])
    distribution = network.compute_actor(torch.zeros(8))
    assert distribution.discrete.logits[0].exp().tolist() == pytest.approx([0.995, 0.005])
    assert (distribution.continuous.mean.item(), distribution.continuous.std.item()) == pytest.approx((1, 0.1))


def test_the_image_decoder_starts_with_as_many_weights_as_its_authors():
    """For 64×64 images at the size 12M."""
    weights = [each.numel() for each in BlockProjection(2048, 512, 256, 4 * 4 * 64).parameters() if each.ndim > 1]
    assert sorted(weights) == [1024, 2048 * 1024 // 8, 512 * 512, 512 * 1024]


@pytest.mark.parametrize("outputs", [32, 27])
def test_each_of_its_first_values_sees_one_block_of_the_memory_and_every_latent(outputs):
    sees = torch.autograd.functional.jacobian(BlockProjection(16, 3, 4, outputs), torch.randn(19)) != 0
    assert torch.equal(sees[:, :16], torch.arange(outputs)[:, None] % 8 == torch.arange(16) // 2)
    assert sees[:, 16:].all()


def test_a_batch_starts_with_the_newest_sequence():
    arguments = DREAMER | {"hidden_sizes": [8], "sequence_length": 4, "warmup_steps": 4, "batch_size": 2}
    batches = batches_of(DreamerV3, partial(Counter, 99), 28, arguments, normalize_observations=False)
    # A round of 4 steps completes the sequence that ends on its first.
    assert [batch["observation"][0, :, 0].tolist() for batch in batches] == [
        list(range(start, start + 5)) for start in range(0, 24, 4)
    ]


def test_laprop_clips_normalises_and_then_adds_momentum():
    weight = torch.nn.Parameter(torch.tensor([10.0]))
    optimizer = LaProp([weight], lr=2, betas=(0.5, 0.5), warmup=2)
    weight.grad = torch.tensor([100.0])
    optimizer.step()
    assert weight.item() == 9
    weight.grad = torch.tensor([-1.0])
    optimizer.step()
    # The first gradient was clipped to 3.
    assert weight.item() == pytest.approx(9 - 2 * (1 - 2 / math.sqrt((9 + 2) / 3)) / 3)


def test_windows_are_rewritten_unless_they_are_gone():
    def rows(count):
        flags = {"first": [True] + [False] * (count - 1), "valid": [True] * count}
        return flags | dict.fromkeys(("terminated", "truncated"), [False] * count) | {"state": np.zeros(count)}

    buffer = ReplayBuffer(4, window=Window(3))
    buffer.add(rows(3))
    index = buffer.sample_indexed(1)["index"]
    buffer.rewrite(index, {"state": [[1, 2, 3]]})
    assert buffer.sample(1)["state"].tolist() == [[1, 2, 3]]
    buffer.add(rows(4))
    buffer.rewrite(index, {"state": [[1, 2, 3]]})
    assert not buffer.sample(20)["state"].any()


def test_an_update_stores_each_state_where_the_next_row_starts_from_it():
    checked = []

    class Watching(DreamerV3):
        def loss(self, batch):
            loss, self.found = super().loss(batch)
            return loss, self.found

        def on_train_batch_end(self, *args):
            if self._latest is not None:
                stored = self.trainer.datamodule.buffer.sample_indexed(300)
                memory = stored["model_memory"][stored["index"] == self._latest["index"].item()][0]
                checked.append(np.array_equal(memory[2:], self.found["model_memory"][0, :-1].detach()))

    fit(Watching(hidden_sizes=[8], **DREAMER | {"batch_size": 1, "sequence_length": 4}), "CartPole-v1", 32)
    assert checked == [True] * 4


@pytest.mark.parametrize(("ending", "value"), [("truncated", 5), ("terminated", 1)])
def test_values_bootstrap_through_a_time_limit_and_not_through_a_termination(ending, value):
    model = small("dreamerv3", **LEARNS | {"lr": 2e-2, "gamma": 0.8, "horizon": 4, "sequence_length": 4})
    fit(model, partial(Constant, 3 if ending == "truncated" else 1, ending), 300)
    model.policy.act(Constant().reset()[0])
    found = model.actor_critic.compute_critic(model.policy.unpack(model.policy._own_memory).features.clone())
    assert found.item() == pytest.approx(value, rel=0.15)


class Uneven(Recall):
    """One side pays more. Equal pay is an exclusive-or, which a model is slow to notice."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (1 + 2 * self.side), *rest


def test_it_remembers():
    sizes = {
        "batch_size": 16,
        "sequence_length": 6,
        "num_latents": 1,
        "num_classes": 4,
        "bins": 63,
        "warmup_steps": 100,
    }
    model = small("dreamerv3", **LEARNS | sizes | {"lr": 1e-2}, gamma=0.9, free_nats=0.1, entropy_coef=0.2)
    assert score(fit(model, Uneven, 1000, num_envs=4, eval_env=Recall, test_episodes=20)) == 1


def test_it_learns_from_demonstrations_too():
    trainer = fit(small("dreamerv3"), "Pendulum-v1", 32, demonstrations=RECORDED / "pendulum-v0", offline_steps=16)
    assert trainer.optimizers[0].state_dict()["state"][0]["step"] == 16 + 4


def test_only_the_first_of_two_ranks_draws():
    def run(rank):
        trainer = quiet_trainer(devices=2, logger=CSVLogger("logs", version=0))
        trainer.fit(small("dreamerv3"), small_data("dreamerv3", total_steps=64, val_every=32))

    results(run)
    assert len(list(Path("logs").rglob("imagination/*.png"))) == 2


def test_validation_logs_a_picture_of_every_kind_of_entry():
    seen = spaces.Dict(
        camera=spaces.Box(0, 255, (10, 14, 3), np.uint8),
        board=spaces.Box(0, 1, (5, 5, 2), bool),
        gear=spaces.MultiDiscrete([2, 3]),
        speed=spaces.Box(-1, 1, (2,)),
    )
    data = small_data("dreamerv3", env=partial(Strict, seen), total_steps=24, val_every=24, frame_stack=2)
    trainer = make_trainer("run", accelerator="cpu", enable_progress_bar=False)
    trainer.fit(small("dreamerv3", sequence_length=4, channel_multiplier=1), data)
    client = Store().connect()
    (run,) = client.search_runs([client.get_experiment_by_name("rl-lightning").experiment_id])
    assert [each.path for each in client.list_artifacts(run.info.run_id, "imagination")] == [
        "imagination/000000024.png"
    ]
    assert Path("run/imagination/000000024.png").read_bytes().startswith(b"\x89PNG")
