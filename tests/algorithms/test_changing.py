"""Changing an algorithm is short, and nothing that a subclass writes is ignored."""

import runpy
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from rl_lightning import DQN, PPO, SAC, ConfigError, EnvDataModule, make_trainer
from tests.conftest import ROOT
from tests.probes import Constant, Counter, Mimic
from tests.support import SMALL, fit, quiet_trainer, same_weights, score, small, small_data


def variant(name, **methods):
    algorithm, arguments, _ = SMALL[name]
    return type("Variant", (algorithm,), methods | {"__module__": __name__})(**{"hidden_sizes": [8], **arguments})


def train(name, model):
    quiet_trainer().fit(model, small_data(name, total_steps=32))


@pytest.mark.parametrize("name", SMALL)
def test_every_loss_gets_the_transformed_batch(name):
    model, marks = variant(name, transform_batch=lambda self, batch: batch | {"action": 0 * batch["action"]}), []
    losses = model.losses

    def watched(loss):
        return lambda batch: marks.append(batch["action"].abs().max()) or loss(batch)

    model.losses = lambda: {key: watched(loss) for key, loss in losses().items()}
    train(name, model)
    assert marks
    assert max(marks) == 0


def test_a_bonus_reaches_the_values_once():
    class Bonus(DQN):
        def transform_batch(self, batch):
            return batch | {"reward": batch["reward"] + 2}

    model = Bonus(lr=3e-2, hidden_sizes=[8], warmup_steps=8, round_steps=8, lr_schedule="linear", replay_ratio=0.5)
    trainer = fit(model, Constant, 400, env_kwargs={"length": 1, "ending": "terminated"})
    assert trainer.callback_metrics["train/q"] == pytest.approx(3, abs=0.05)


def read_twice(self, round):
    for batch in round:
        batch["reward"] += 5
    super(type(self), self).learn(round)


def test_a_rollout_can_be_read_twice():
    model, rewards = variant("ppo", learn=read_twice), []
    loss = model.loss
    model.loss = lambda batch: rewards.append(batch["reward"].min()) or loss(batch)
    train("ppo", model)
    assert set(map(float, rewards)) == {6}


def with_extra(self, spaces):
    SAC.build(self, spaces)
    self.extra = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("name", "methods", "message"),
    [
        ("dqn", {"learn": read_twice}, "round was read twice"),
        ("dqn", {"learn": lambda self, round: (next(iter(round), None), DQN.learn(self, round))}, "read twice"),
        ("ppo", {"transform_batch": lambda self, batch: None}, "must return the batch"),
        (
            "sac",
            {"loss": lambda self, batch: None},
            "Variant.loss would never be called. Use critic_loss or actor_loss",
        ),
        ("tdmpc2", {"loss": lambda self, batch: None}, "Use model_loss or"),
        ("ppo", {"critic_loss": lambda self, batch: None}, "Variant.critic_loss would never be called. Use loss"),
        ("dqn", {"configure_gradient_clipping": lambda self, *_: None}, "Use max_grad_norm"),
        ("sac", {"losses": lambda self: SAC.losses(self) | {"more": None}}, r"but SAC.learn steps \['critic', 'actor'"),
        ("sac", {"build": with_extra}, "No optimiser holds extra,"),
    ],
)
def test_what_would_do_nothing_is_refused(name, methods, message):
    with pytest.raises(ConfigError, match=message):
        train(name, variant(name, **methods))


def test_a_loss_that_the_subclass_calls_itself_is_in_use():
    calls = []

    def loss(self, batch):
        return PPO.loss(self, batch)[0] + self.value_loss(batch), {}

    train("ppo", variant("ppo", loss=loss, value_loss=lambda self, batch: calls.append(1) or 0))
    assert len(calls) == 8


class Listener(L.Callback):
    def __init__(self):
        self.episodes = []

    def on_episode_end(self, trainer, model, episode):
        self.episodes.append(episode)


class Plain(Counter):
    def _observe(self):
        return 0 * super()._observe()


def vector():
    return gym.vector.SyncVectorEnv([Plain] * 2)


@pytest.mark.parametrize("env", [Plain, vector])
def test_a_callback_gets_each_episode_with_all_its_infos_across_a_resume(env):
    listener = Listener()
    for ckpt_path, max_steps in ((None, 10), ("a/last.ckpt", -1)):
        data = EnvDataModule(env, num_envs=2, total_steps=40, val_every=0, info_metrics={"cost": "sum"})
        trainer = make_trainer("a", logger=False, callbacks=[listener], max_steps=max_steps)
        trainer.fit(small("a2c"), data, ckpt_path=ckpt_path)
    assert [each.env for each in listener.episodes] == [0, 1] * (6 if env is Plain else 5)
    for episode in listener.episodes:
        assert (episode.figures, episode.terminated) == ({"return": 6, "length": 3, "success": 1, "cost": 3}, True)
        assert [info["cost"] for info in episode.infos] == [0.5, 1, 1.5]


@pytest.mark.filterwarnings("error:.*(dirpath|manual optimization)")
def test_a_stock_model_checkpoint_writes_into_the_run_and_keeps_its_best_across_a_resume():
    for ckpt_path, max_steps in ((None, 48), ("last.ckpt", -1)):
        saver = ModelCheckpoint(monitor="step", mode="max", every_n_train_steps=16, save_top_k=2, filename="{step}")
        trainer = make_trainer(logger=False, callbacks=[saver], max_steps=max_steps)
        trainer.fit(small("ppo"), small_data("ppo"), ckpt_path=ckpt_path and next(Path().rglob(ckpt_path)))
    assert sorted(path.name for path in Path().glob("runs/*/checkpoints/*")) == ["step=80.ckpt", "step=96.ckpt"]


EXAMPLES = ROOT / "docs/examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_public_names(path):
    text = path.read_text()
    assert len(text.splitlines()) < 80
    assert "from rl_lightning." not in text
    assert "._" not in text.replace(".__init__", "")


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_new_replay_algorithm_learns():
    L.seed_everything(0, verbose=False)
    assert score(fit(example("soft_q")["SoftQ"](), Mimic, 480, num_envs=8, test_episodes=16)) == 1


def test_the_changed_critic_loss_is_sacs_own_where_errors_are_small():
    models, arguments = [], SMALL["sac"][1] | {"hidden_sizes": [8], "compile": False}
    for model in (SAC(**arguments), *(example("robust_critic")["RobustSAC"](delta, **arguments) for delta in (1e6, 1))):
        L.seed_everything(0, verbose=False)
        train("sac", model)
        models.append(torch.nn.utils.parameters_to_vector(model.critic.parameters()))
    assert [torch.allclose(models[0], each, atol=1e-6) for each in models[1:]] == [True, False]


def test_curiosity_resumes_exactly():
    names, models = example("curiosity"), []
    for folder, ckpt_path, max_steps in (("a", None, -1), ("b", None, 32), ("b", "b/last.ckpt", -1)):
        L.seed_everything(0, verbose=False)
        models.append(names["CuriousPPO"](rollout_steps=16, batch_size=16, epochs=1))
        data = EnvDataModule(names["far_goal"], total_steps=64, val_every=0)
        make_trainer(folder, logger=False, max_steps=max_steps).fit(models[-1], data, ckpt_path=ckpt_path)
    assert [same_weights(models[0], each) for each in models[1:]] == [False, True]
