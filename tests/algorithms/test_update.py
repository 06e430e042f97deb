from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import _inductor

from rl_lightning import DQN, PPO, ConfigError, EnvDataModule, NonFiniteError
from rl_lightning.algorithms.schedules import Schedule
from rl_lightning.optim import optimization
from rl_lightning.optim.recorded import RecordedGraph
from rl_lightning.optim.update import Update
from rl_lightning.tracing.guard import Watch
from tests.support import SMALL, fit, quiet_trainer, same_weights, small, small_data


def test_an_update_clips_and_moves_only_its_own_parameters():
    own, unused, other = (torch.nn.Parameter(torch.zeros(2)) for _ in range(3))

    def loss(batch):
        return (batch["slope"] * (own + other)).sum(), {"train/slope": batch["slope"].sum(), "each": batch["slope"]}

    update = Update("total", loss, torch.optim.SGD([own, unused], lr=1), max_grad_norm=1)
    assert update({"slope": torch.tensor([3.0, 4.0])})["each"].tolist() == [3, 4]
    assert own.tolist() == pytest.approx([-0.6, -0.8])
    assert unused.tolist() == other.tolist() == [0, 0]
    assert other.grad is None
    update({"slope": torch.tensor([0.0, 0.5])})
    assert own.tolist() == pytest.approx([-0.6, -1.3])
    assert update.pop_means() == pytest.approx(
        {"train/grad_norm": 2.75, "loss/total": -0.2, "train/slope": 3.75}, abs=1e-5
    )
    assert update.pop_means() == {}


@pytest.mark.parametrize("name", SMALL)
def test_compiled_and_eager_updates_agree(name, monkeypatch):
    # Every loss is traced as one graph. Generating code takes up to a minute for each, so only some go that far.
    backend = None if name in ("dqn", "ppo", "sac") else "aot_eager"
    if backend:
        monkeypatch.setattr(_inductor, "compile", lambda graph, *_: torch.no_grad()(graph))
    weights = []
    for compiled, is_recorded in ((False, False), (True, True), (True, False)):
        if compiled and not is_recorded:
            # As for a subclass, and on a GPU.
            monkeypatch.setattr(Watch, "is_replayable", lambda _: False)
            backend = None if name == "dqn" else "aot_eager"
        L.seed_everything(0)
        model = small(name, compile=compiled)
        with torch._inductor.config.patch(fallback_random=True), torch.compiler.set_stance(force_backend=backend):
            quiet_trainer().fit(model, small_data(name))
        assert [update.compiled for update in model.updates.values()] == [compiled] * len(model.updates)
        weights.append(model.state_dict())
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], atol=2e-5, rtol=1e-4)


@pytest.fixture
def graphs(monkeypatch):
    """Those that the compiler is given. They run as they are."""
    given = []
    monkeypatch.setattr(_inductor, "compile", lambda graph, *_: given.append(graph) or torch.no_grad()(graph))
    monkeypatch.setattr(optimization, "MIN_UPDATES_TO_COMPILE", 1)
    monkeypatch.setattr(optimization, "MIN_ROUND_BYTES", 0)
    return given


@pytest.mark.parametrize("name", ["ppo", "dqn", "xqc"])
def test_a_compiled_recording_follows_weights_schedules_and_settings_without_compiling_again(name, graphs):
    def halve_gamma(trainer, model, *_):
        model.note = trainer.global_step // 8
        if trainer.global_step > 30:
            model.gamma /= 2

    weights = []
    for compiled in (False, True):
        L.seed_everything(0)
        model = small(name, compile=compiled, **{"clip_range_schedule": "linear"} if name == "ppo" else {})
        callback = LambdaCallback(on_train_batch_end=halve_gamma)
        quiet_trainer(callbacks=[callback]).fit(model, small_data(name, total_steps=48))
        weights.append(model.state_dict())
    assert len(graphs) == len(model.updates)
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_an_update_is_traced_again_only_for_a_setting_that_it_reads(graphs, monkeypatch):
    def anneal(trainer, model, *_):
        model.policy.noise_std *= 0.9
        if trainer.global_step == 28:
            model.policy.actor[1][1].alpha = 0.1

    traces, weights, compile = [], [], RecordedGraph._compile
    monkeypatch.setattr(RecordedGraph, "_compile", lambda *args: traces.append(args) or compile(*args))
    for compiled in (False, True):
        L.seed_everything(0)
        model = small("td3", compile=compiled, activation="elu", actor_delay=1)
        callback = LambdaCallback(on_train_batch_end=anneal)
        quiet_trainer(callbacks=[callback]).fit(model, small_data("td3", total_steps=40))
        weights.append(model.state_dict())
    # The target actor, which the critics' loss reads, has an `alpha` too.
    assert len(traces) == 4
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


def test_a_recording_for_the_compiler_takes_no_path_that_is_meant_for_eager_kernels(graphs):
    fit(small("dqn", compile=True, num_quantiles=200), "CartPole-v1", 28)
    assert graphs[0].code.count("aten.clamp.default(") < 4


def test_demonstrations_and_collected_steps_share_their_graphs(graphs):
    quiet_trainer().fit(model := small("iql", compile=True), small_data("iql", total_steps=48))
    assert model.updates["critic"].steps_taken > 16
    assert len(graphs) == len(model.updates)


def test_auto_compiles_a_small_update_only_in_a_very_long_run_and_a_resume_keeps_the_choice(
    graphs, monkeypatch, tmp_path
):
    for needed in (1e9, 2):
        monkeypatch.setattr(optimization, "MIN_UPDATES_TO_COMPILE_SMALL", needed)
        fit(small("ppo"), "CartPole-v1", 16).save_checkpoint(tmp_path / f"{needed}.ckpt")
        assert len(graphs) == (needed == 2)
    for needed, saved, count in ((2, 1e9, 1), (1e9, 2, 2)):
        monkeypatch.setattr(optimization, "MIN_UPDATES_TO_COMPILE_SMALL", needed)
        data = EnvDataModule("CartPole-v1", total_steps=32, val_every=0)
        quiet_trainer().fit(small("ppo"), data, ckpt_path=tmp_path / f"{saved}.ckpt")
        assert len(graphs) == count


@pytest.mark.parametrize(
    ("make", "total_steps", "expected"),
    [(PPO, 5e5, False), (PPO, 1e6, True), (DQN, 1e7, False), (partial(DQN, round_steps=256), 1e6, True)],
)
def test_auto_compiles_a_small_update_only_where_it_was_seen_to_pay(make, total_steps, expected):
    data = EnvDataModule("CartPole-v1", total_steps=total_steps, val_every=0)
    quiet_trainer(limit_train_batches=0).fit(model := make(), data)
    assert model.updates["total"].even_small == expected


def test_a_compiler_that_fails_leaves_the_replay_under_auto_and_is_named_under_true(graphs, monkeypatch, caplog):
    def fail(*_):
        raise OSError("g++ is too old")

    monkeypatch.setattr(_inductor, "compile", fail)
    models = []
    for needed in (1, 1e9):
        monkeypatch.setattr(optimization, "MIN_UPDATES_TO_COMPILE_SMALL", needed)
        L.seed_everything(0)
        models.append(fit(small("ppo"), "CartPole-v1", 16).lightning_module)
    assert same_weights(*models)
    assert caplog.text.count("g++ is too old") == 1
    with pytest.raises(ConfigError, match=r"g\+\+ is too old. Set compile to false"):
        fit(small("ppo", compile=True), "CartPole-v1", 16)


class Untraceable(PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss * (2 if loss > 0 else 1), metrics


def test_auto_compiles_long_runs_only_and_only_with_a_compiler(monkeypatch):
    def compiles(total_steps):
        model = PPO()
        quiet_trainer(limit_train_batches=0).fit(model, small_data("ppo", total_steps=total_steps))
        return model.updates["total"].compiled

    assert not compiles(50_000)
    assert compiles(1_000_000)
    monkeypatch.setenv("PATH", "")
    assert not compiles(1_000_000)
    with pytest.raises(ConfigError, match=r"needs a C\+\+ compiler"):
        fit(PPO(compile=True), "CartPole-v1", 0)


def test_a_loss_that_cannot_compile_runs_eagerly_under_auto_and_is_refused_under_true(monkeypatch, caplog):
    monkeypatch.setattr(optimization, "MIN_UPDATES_TO_COMPILE", 1)
    assert fit(Untraceable(rollout_steps=8, epochs=1), "CartPole-v1", 16).global_step == 16
    assert caplog.text.count("runs eagerly") == 1
    with pytest.raises(ConfigError, match="Set compile to false"):
        fit(Untraceable(rollout_steps=8, compile=True), "CartPole-v1", 16)


def test_a_loss_that_is_not_finite_stops_the_run_and_is_named():
    class Diverging(PPO):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            extra = loss * (float("inf") if self.steps > 16 else 0)
            return loss + extra, metrics | {"loss/extra": extra}

    with pytest.raises(NonFiniteError, match=r"loss/extra.* ends at step 24"):
        fit(Diverging(rollout_steps=8, epochs=1), "CartPole-v1", 80)


def test_schedules_follow_environment_steps():
    seen = []

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, model, *args):
            seen.extend([trainer.optimizers[0].param_groups[0]["lr"], model.clip_range().item()])

    model = PPO(lr=0.4, lr_schedule="linear", clip_range_schedule="cosine", rollout_steps=5, epochs=1)
    fit(model, "CartPole-v1", 40, num_envs=2, callbacks=[Watch()])
    assert seen == pytest.approx([0.4, 0.2, 0.3, 0.17071, 0.2, 0.1, 0.1, 0.02929], abs=1e-5)


@pytest.mark.parametrize(("progress", "value"), [(0, 1), (0.05, 0.6), (0.1, 0.2), (1, 0.2)])
def test_a_schedule_may_end_early(progress, value):
    schedule = Schedule(1, "linear", end=0.2, duration=0.1)
    schedule.move_to(progress)
    assert schedule().item() == pytest.approx(value)


def test_a_subclass_may_bring_its_own_optimiser_but_no_scheduler():
    class WithSGD(PPO):
        def configure_optimizers(self):
            self.policy.network.actor.requires_grad_(False)
            return torch.optim.SGD(self.policy.network.critic.parameters(), lr=0.1)

    model = WithSGD(rollout_steps=8)
    fit(model, "CartPole-v1", 0)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fit(model, "CartPole-v1", 8)
    changed = {name.split(".")[2] for name, value in model.named_parameters() if not torch.equal(value, before[name])}
    assert changed == {"critic"}

    class WithScheduler(PPO):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ConfigError, match="Use lr_schedule"):
        fit(WithScheduler(), "CartPole-v1", 8)
