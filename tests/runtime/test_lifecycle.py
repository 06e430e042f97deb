"""Lightning's hooks are the user's, and what a user changes during a fit takes effect or is refused by name."""

import inspect
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core.hooks import CheckpointHooks, ModelHooks
from torch import nn

from rl_lightning import PPO, Algorithm, ConfigError, EnvDataModule, load_policy, log_policy, make_trainer
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.support import SMALL, fit, quiet_trainer, same_weights, small, small_data

# Those that Lightning itself leaves empty, less the ones that are refused.
HOOKS = [
    name
    for name in (*vars(ModelHooks), *vars(CheckpointHooks), "setup", "teardown")
    if (name.startswith("on_") or name in ("configure_model", "setup", "teardown"))
    and not any(word in name for word in ("_model_", "on_before_backward", "on_before_zero_grad"))
]


def train(model, *callbacks, name="ppo", max_steps=-1, ckpt_path=None, **data):
    L.seed_everything(0, verbose=False)
    trainer = quiet_trainer(callbacks=list(callbacks), max_steps=max_steps)
    trainer.fit(model, small_data(name, **data), ckpt_path=ckpt_path)
    return trainer


def at(step, change):
    """Calls `change(trainer, model)` after the round that ends at `step`."""
    return LambdaCallback(on_train_batch_end=lambda t, model, *_: change(t, model) if t.global_step == step else None)


def setting(step, name, value):
    return at(step, lambda _, model: setattr(model, name, value))


def rates():
    """A callback whose `seen` has the first group's rate at the last update of each round, by step."""
    callback = LambdaCallback(
        on_before_optimizer_step=lambda t, _, optimizer: seen.update({t.global_step: optimizer.param_groups[0]["lr"]})
    )
    callback.seen = seen = {}
    return callback


def test_no_algorithm_has_a_hook_of_its_own():
    shared = {"configure_model", "on_load_checkpoint", "on_save_checkpoint"}
    for algorithm, *_ in SMALL.values():
        own = {name for name in HOOKS if getattr(algorithm, name) is not getattr(L.LightningModule, name)}
        assert own == shared


@pytest.mark.parametrize("name", ["ppo", "dqn", "dreamerv3"])
def test_every_hook_can_be_overridden_without_super(name):
    algorithm, arguments, _ = SMALL[name]
    called = set()
    hooks = {hook: lambda self, *_, hook=hook, **__: called.add(hook) for hook in HOOKS}
    own = type(algorithm.__name__, (algorithm,), hooks)
    arguments = arguments | {"hidden_sizes": [8], "compile": False}
    results = []
    for kind, stops in ((algorithm, [-1]), (own, [48, -1])):
        for stop, start in zip(stops, (None, "a.ckpt"), strict=False):
            trainer = train(model := kind(**arguments), name=name, max_steps=stop, ckpt_path=start, val_every=48)
            trainer.save_checkpoint("a.ckpt")
        results.append((model.state_dict(), trainer.test(model, trainer.datamodule, verbose=False)))
    assert same_weights(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert {hook for hook in HOOKS if "predict" not in hook} == called


class Noting:
    """A mixin that knows nothing of the algorithm."""

    def configure_model(self):
        self.extra = getattr(self, "extra", None) or nn.Linear(1, self.policy.spaces.action.size)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = checkpoint[KEY]["steps"]

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class Noted(Noting, PPO):
    pass


class Polite(Noted):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["note"] += 1


@pytest.mark.parametrize(("kind", "note"), [(Noted, 96), (Polite, 97)])
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_subclasss_own_keys_and_layers_come_back(kind, note, weights_only):
    train(model := kind(rollout_steps=8, epochs=1)).save_checkpoint("a.ckpt", weights_only=weights_only)
    loaded = kind.load_from_checkpoint("a.ckpt")
    assert (loaded.note, same_weights(loaded, model)) == (note, True)
    if weights_only and kind is Noted:
        assert log_policy("a.ckpt", trust=True).startswith("models:/")


def test_a_datamodules_hooks_and_state_are_the_users():
    class Counting(EnvDataModule):
        setups = 0

        def setup(self, stage):
            self.setups += 1

        def teardown(self, stage):
            pass

        def state_dict(self):
            return {"steps": self.setups}

        def load_state_dict(self, state_dict):
            self.setups += state_dict["steps"]

    straight = train(small("ppo")).lightning_module
    for max_steps, start in ((48, None), (-1, "a.ckpt")):
        L.seed_everything(0)
        trainer, data = quiet_trainer(max_steps=max_steps), Counting("CartPole-v1", num_envs=2, total_steps=96)
        trainer.fit(model := small("ppo"), data, ckpt_path=start)
        trainer.save_checkpoint("a.ckpt")
    assert (data.setups, same_weights(model, straight)) == (2, True)


def test_hooks_that_draw_random_numbers_leave_a_resume_exact():
    def draws():
        return LambdaCallback(on_train_start=lambda *_: torch.rand(9), on_train_epoch_start=lambda *_: torch.rand(9))

    straight = train(small("ppo"), draws())
    train(small("ppo"), draws(), max_steps=48).save_checkpoint("a.ckpt")
    resumed = train(small("ppo"), draws(), ckpt_path="a.ckpt")
    assert same_weights(straight.lightning_module, resumed.lightning_module)


def test_a_callback_reaches_the_envs_after_an_exception_and_they_are_then_closed():
    seen = []
    watch = LambdaCallback(on_exception=lambda trainer, *_: seen.extend(trainer.datamodule.call("spec")))
    trainer, data = quiet_trainer(callbacks=[watch, at(16, lambda *_: 1 / 0)]), small_data("ppo")
    with pytest.raises(ZeroDivisionError):
        trainer.fit(small("ppo"), data)
    assert ([spec.id for spec in seen], len(trainer.callbacks)) == (["CartPole-v1"] * 2, 3)
    with pytest.raises(ConfigError, match="only during fit"):
        data.call("spec")


def test_a_training_step_that_leaves_out_super_is_refused():
    class Alone(PPO):
        def training_step(self, round):
            self.learn(round)

    with pytest.raises(ConfigError, match=r"must call super\(\).training_step"):
        train(Alone(rollout_steps=8))


def scale_in_place(weight):
    weight.grad.mul_(weight.grad > 0)


def assign(weight):
    weight.grad = weight.grad * (weight.grad > 0)


def assign_data(weight):
    weight.grad.data = weight.grad * (weight.grad > 0)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
@pytest.mark.parametrize("change", [assign, assign_data])
def test_a_gradient_that_a_hook_replaces_is_used_once(hook, change):
    def trained(change):
        callback = LambdaCallback(**{hook: lambda _, model, *rest: [change(each) for each in model.parameters()]})
        return train(small("ppo"), callback).lightning_module

    assert same_weights(trained(change), trained(scale_in_place))
    assert not same_weights(trained(change), trained(lambda _: None))


def test_a_gradient_that_a_hook_drops_leaves_its_weight_alone():
    kept = {}

    def drop(trainer, model, optimizer):
        if trainer.global_step > 32:
            kept.setdefault("before", {name: each.clone() for name, each in model.named_parameters()})
            model.policy.network.critic.zero_grad()

    model = train(small("ppo"), LambdaCallback(on_before_optimizer_step=drop)).lightning_module
    moved = {name.split(".")[2] for name, each in model.named_parameters() if not each.equal(kept["before"][name])}
    assert moved == {"actor"}


def lower_group(trainer, model):
    trainer.optimizers[0].param_groups[0] |= {"lr": 1e-5, "betas": (0.5, 0.6)}


@pytest.mark.parametrize("change", [lower_group, lambda _, model: setattr(model, "lr", 1e-5)])
@pytest.mark.parametrize("stop", [32, 64])
def test_a_new_rate_lasts_through_a_resume_unless_lr_is_changed(change, stop):
    straight = train(small("ppo", lr=1e-3), at(32, change), watch := rates())
    assert list(watch.seen.values()) == [1e-3] * 2 + [1e-5] * 4
    train(small("ppo", lr=1e-3), at(32, change), max_steps=stop).save_checkpoint("a.ckpt")
    resumed = train(small("ppo", lr=1e-3), ckpt_path="a.ckpt")
    assert same_weights(straight.lightning_module, resumed.lightning_module)
    train(small("ppo", lr=0.02), watch := rates(), ckpt_path="a.ckpt")
    assert set(watch.seen.values()) == {0.02}


def test_the_schedule_scales_a_rate_that_was_set():
    train(small("ppo", lr=1.0, lr_schedule="linear"), at(48, lower_group), watch := rates())
    assert [watch.seen[step] for step in (16, 64, 96)] == pytest.approx([1, 1e-5 / 2, 1e-5 / 6])


def test_lr_moves_every_group_in_proportion():
    trainer = train(small("tdmpc2", lr=0.1, encoder_lr_scale=0.5), setting(32, "lr", 0.01), name="tdmpc2")
    found = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
    assert found == pytest.approx([0.01, 0.005, 0.01])


# A value that differs from the default, where halving it will not do.
OTHER = {"lr_schedule": "linear", "lr_warmup_steps": 1000, "max_grad_norm": 1e-3, "target_kl": 1e-12, "epochs": 3}
OTHER |= {"entropy_coef": 0.5, "horizon": 2, "weighting": "optimistic", "batch_size": 4}
OTHER |= {"target_update_every": 4, "free_nats": 0.0, "ema_decay": 0.1, "td_lambda": 0.1}
OTHER |= {"actor_delay": 2, "target_noise_std": 0.4}


@pytest.mark.parametrize("name", SMALL)
def test_each_live_argument_acts_as_if_it_had_been_given(name):
    def trained(*callbacks, **arguments):
        model = small(name, **{"lr_schedule": "constant", "lr_warmup_steps": 0} | arguments)
        return train(model, *callbacks, name=name, total_steps=48).lightning_module

    usual = trained()
    # IQL's values have started from a level that depends on gamma.
    apart = {"target_entropy", "target_entropy_scale", *["gamma"] * (name == "iql")}
    values = {key: getattr(usual, key) for key in usual.live_arguments - apart}
    values = {key: OTHER.get(key, not value if type(value) is bool else None) for key, value in values.items()}
    values = {key: getattr(usual, key) / 2 if value is None else value for key, value in values.items()}
    change = LambdaCallback(on_train_start=lambda _, model: [setattr(model, *item) for item in values.items()])
    # These two take effect from the end of the next round.
    later = {key: values.pop(key) for key in ("lr_schedule", "lr_warmup_steps")}
    assert same_weights(trained(change), trained(**values))
    assert not same_weights(trained(change), usual)
    for key, value in later.items():
        set_early = LambdaCallback(on_train_start=lambda _, model, item=(key, value): setattr(model, *item))
        assert not same_weights(trained(set_early), usual)


def test_a_setting_that_was_changed_lasts_through_a_resume():
    straight = train(small("ppo"), setting(16, "entropy_coef", 0.5))
    train(small("ppo"), setting(16, "entropy_coef", 0.5), max_steps=48).save_checkpoint("a.ckpt")
    assert same_weights(straight.lightning_module, train(small("ppo"), ckpt_path="a.ckpt").lightning_module)
    assert train(small("ppo", entropy_coef=0.1), ckpt_path="a.ckpt").lightning_module.entropy_coef == 0.1


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_every_other_argument_is_refused(name):
    model = small(name)
    kinds = [kind for kind in type(model).__mro__ if issubclass(kind, Algorithm)]
    fixed = {key for kind in kinds for key in inspect.signature(kind).parameters} - model.live_arguments - {"kwargs"}
    change = at(16, lambda _, model: vars(model).update(dict.fromkeys(fixed, "other")))
    with pytest.raises(ConfigError, match="changed during the fit") as refusal:
        train(model, change, name=name)
    assert all(f"model.{key}" in str(refusal.value) for key in fixed)


def thaw(trainer, model):
    model.policy.network.actor.encoder.requires_grad_(True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (thaw, "policy.network.actor.encoder.custom.weight was unfrozen during the fit"),
        (lambda _, model: model.requires_grad_(False), "was frozen during the fit"),
        (lambda _, model: setattr(model.hparams, "lr", 1), "model.hparams.lr was changed"),
        (lambda _, model: setattr(model, "policy", nn.Identity()), "model.policy was changed"),
        (lambda _, model: setattr(model, "lr", 0), "lr must be a number above 0"),
        (lambda trainer, _: setattr(trainer.datamodule, "total_steps", 10**6), "data.total_steps was changed"),
        (lambda trainer, _: setattr(trainer, "val_check_interval", 8), "trainer.val_check_interval was changed"),
        (lambda trainer, _: setattr(trainer, "gradient_clip_val", 1), "trainer.gradient_clip_val was changed"),
        (lambda trainer, _: setattr(trainer, "optimizers", [*trainer.optimizers, 1][:0]), "optimizers was changed"),
        (lambda trainer, _: trainer.optimizers[0].add_param_group({"params": torch.ones(1)}), "add_param_group"),
    ],
)
def test_a_change_that_would_be_lost_is_refused_by_name(change, message):
    with pytest.raises(ConfigError, match=message):
        train(small("ppo", encoder=nn.Linear(4, 4).requires_grad_(False)), at(16, change))


def test_a_subclasss_argument_is_refused_only_if_the_experience_reads_it():
    class Own(PPO):
        def __init__(self, length=8, bonus=0.0):
            super().__init__(rollout_steps=8, epochs=1)
            self.length, self.bonus = length, bonus

        def experience(self):
            return type(super().experience())(self.length)

    assert train(Own(), setting(16, "bonus", 1.0)).global_step == 96
    with pytest.raises(ConfigError, match=r"model\.length was changed"):
        train(Own(), setting(16, "length", 4))


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start"])
def test_weights_can_be_frozen_until_the_first_round(hook):
    before = train(small("ppo"), total_steps=0).lightning_module.policy.network
    freeze = LambdaCallback(**{hook: lambda _, model: model.policy.network.actor.requires_grad_(False)})
    after = train(small("ppo"), freeze).lightning_module.policy.network
    assert (same_weights(before.actor, after.actor), same_weights(before.critic, after.critic)) == (True, False)


def test_a_loss_that_is_replaced_takes_effect():
    def flatten(trainer, model):
        usual = model.loss
        model.loss = lambda batch: (0 * usual(batch)[0], usual(batch)[1])

    model = train(small("ppo"), at(16, flatten)).lightning_module
    assert not any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
    assert model.trainer.callback_metrics["loss/total"] == 0


def test_a_new_logging_interval_takes_effect():
    trainer = quiet_trainer(logger=L.pytorch.loggers.CSVLogger("logs"), log_every_n_steps=1000)
    trainer.callbacks.append(at(32, lambda trainer, _: setattr(trainer, "log_every_n_steps", 16)))
    trainer.fit(small("ppo"), small_data("ppo"))
    header, *rows = (line.split(",") for line in next(Path("logs").rglob("metrics.csv")).read_text().splitlines())
    assert [int(row[header.index("step")]) for row in rows] == [0, 48, 64, 80, 96]


def test_an_encoder_that_lightning_cannot_pickle_is_saved():
    trainer = fit(model := small("ppo", encoder=lambda: nn.Linear(4, 3)), "CartPole-v1", 8)
    trainer.save_checkpoint("a.ckpt")
    assert same_weights(load_policy("a.ckpt", trust=True), model.policy)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_of_the_stock_cli_opens(cli):
    flags = "fit --model rl_lightning.A2C --data.env CartPole-v1 --data.total_steps 10 --trainer.logger false"
    stock = LightningCLI(Algorithm, EnvDataModule, None, subclass_mode_model=True, args=flags.split())
    stock.trainer.save_checkpoint("a.ckpt")
    assert same_weights(load_policy("a.ckpt"), stock.model.policy)
    checkpoint = torch.load("a.ckpt")
    assert "_class_path" not in checkpoint[KEY]["config"]["model"]["init_args"]
    # As 0.1.0 saved it.
    checkpoint[KEY]["config"]["model"]["init_args"] |= {"_class_path": "rl_lightning.A2C", "_instantiator": "a.b"}
    torch.save(checkpoint, "a.ckpt")
    assert cli("test --ckpt_path a.ckpt --data.test_episodes 1 --trainer.logger false")[0] == 0


def test_a_checkpoint_follows_every_hook_of_its_round():
    class Counting(PPO):
        def on_train_batch_end(self, *args):
            self.rounds = getattr(self, "rounds", 0) + 1
            if self.rounds == 3:
                raise InterruptedError

        def on_save_checkpoint(self, checkpoint):
            checkpoint["rounds"] = getattr(self, "rounds", 0)

    trainer = make_trainer("run", logger=False, checkpoint_every=1, enable_progress_bar=False)
    with pytest.raises(InterruptedError):
        trainer.fit(Counting(rollout_steps=8), small_data("ppo"))
    saved = read_checkpoint("run/last.ckpt")
    assert saved["global_step"] == 16 * saved["rounds"] > 0
