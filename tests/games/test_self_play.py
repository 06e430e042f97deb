"""PPO in a game: its reference, each player's memory, and runs that stop and go on."""

import math
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_lightning import PPO, EnvError, Game, load_policy, make_trainer
from rl_lightning.envs.games.turns import Turns
from rl_lightning.networks.distributions import Categoricals
from rl_lightning.objectives.losses import masked_mean
from rl_lightning.optim.compiling import has_compiler
from rl_lightning.policies.games.lineup import Lineup
from rl_lightning.runtime.checkpoint import KEY, read_checkpoint
from tests.games.probes import Alternating, Matrix, PlannedTurns, Secrets, Unlike, coin, plan, random_steps
from tests.probes import UNIT
from tests.runtime.resume_cases import NORMALISED, POOL
from tests.runtime.test_distributed import same_state
from tests.runtime.two_ranks import results
from tests.support import fit, quiet_trainer, same_weights, small, small_data

SIDES = ["player_0", "player_1"]
TINY = {"rollout_steps": 8, "batch_size": 8, "epochs": 1, "hidden_sizes": [8], "compile": False}


def run(model=None, trainer=None, ckpt_path=None, **data):
    L.seed_everything(0, verbose=False)
    model, trainer = model or PPO(**TINY), trainer or quiet_trainer()
    trainer.fit(model, small_data("ppo", **{"env": Secrets, "total_steps": 64} | data), ckpt_path=ckpt_path)
    return model


class Keeping(PPO):
    """Keeps each rollout's decisions, and the loss's metrics on all of them before it learns."""

    def with_advantages(self, rollout):
        self.decisions = super().with_advantages(rollout)
        vars(self).setdefault("before", []).append(self.loss(self.decisions)[1])
        return self.decisions


@pytest.mark.parametrize(
    ("data", "defaults"),
    [
        ({"env": Secrets}, (0.1, 0.2, "linear")),
        ({"env": partial(Unlike, dict.fromkeys("ab", (UNIT, UNIT)))}, (0, 0.2, "linear")),
        ({"env": Secrets, "team_reward": "sum"}, (0, 0, "constant")),
        ({"env": partial(Secrets, 1)}, (0, 0, "constant")),
        ({"env": "CartPole-v1"}, (0, 0, "constant")),
    ],
)
def test_only_rivals_change_the_defaults(data, defaults):
    model = run(total_steps=0, **data)
    assert (model.entropy_coef, model.reference_coef, model.lr_schedule) == defaults
    assert (model.hparams.entropy_coef, model.hparams.reference_coef, model.hparams.lr_schedule) == defaults


def test_a_weight_of_zero_is_plain_ppo():
    class Weightless(PPO):
        def on_train_start(self):
            vars(self)["reference_coef"] = 0.0

        live_arguments = PPO.live_arguments | {"reference_coef"}

    plain = run(PPO(**TINY, reference_coef=0))
    assert plain.reference is None
    assert same_weights(run(Weightless(**TINY)).policy, plain.policy)
    assert not same_weights(run().policy, plain.policy)


def test_the_divergence_is_zero_just_after_each_refresh():
    model = run(Keeping(**TINY, reference_every=3, lr=0.01), total_steps=16 * 7)
    assert [each["train/reference_kl"].item() == 0 for each in model.before] == [True, False, False] * 2 + [True]


@pytest.mark.parametrize("third", [-50.0, 1e30, math.inf])
def test_the_divergence_runs_from_the_policy_to_the_reference_over_legal_moves(third):
    mask = torch.tensor([True, True, False])
    even, skewed = (
        Categoricals(torch.tensor([*np.log(chances), third]), (3,), mask) for chances in ([0.5, 0.5], [0.9, 0.1])
    )
    assert even.kl_to(skewed.flat()).item() == pytest.approx(0.511, abs=5e-4)
    assert skewed.kl_to(even.flat()).item() == pytest.approx(0.368, abs=5e-4)


def test_the_loss_adds_that_divergence_and_the_targets_know_nothing_of_it():
    model = run(Keeping(**TINY), env=Matrix, team_reward="own", total_steps=16)
    batch = model.decisions | {"action_mask": torch.tensor([True, True, False]).expand(4, 8, 3)}
    batch["action"] = batch["action"].clamp(max=1)
    for network, chances in ((model.networks[0], [0.5, 0.5, 7]), (model.reference.copies[0], [0.9, 0.1, 3])):
        (layer,) = network.actor.head.output_layers
        layer.weight.data.zero_(), layer.bias.data.copy_(torch.tensor(chances).log())
    plain = {name: column for name, column in batch.items() if name != "reference"}
    loss, metrics = model.loss(plain | {"reference": model.reference(0, batch)})
    assert (loss - model.loss(plain)[0]).item() == pytest.approx(0.2 * 0.511, abs=1e-4)
    assert metrics["train/entropy"].item() == pytest.approx(math.log(2))
    torch.testing.assert_close(batch["target"], batch["reward"])


def test_rows_that_nobody_acted_in_cannot_overflow_the_loss():
    env = partial(Unlike, dict.fromkeys("ab", (UNIT, spaces.Box(-1, 1, (8,)))))
    model = run(Keeping(**TINY, initial_std=0.01), env=env, game=Game(sides=["a", "b"]), total_steps=16)
    (layer,), batch = model.networks[1].actor.head.output_layers, model.decisions
    # A final observation's row has no action, which lies 100 deviations from this mean.
    layer.weight.data.zero_(), layer.bias.data.fill_(1)
    batch = model.with_advantages({name: torch.cat([each, each[:, -1:]], 1) for name, each in batch.items()})
    batch["action"] = torch.where(batch["valid"][..., None], 1, batch["action"])
    batch["log_probs"][batch["valid"]] = 30
    layer.bias.data.fill_(0.99)
    assert torch.autograd.grad(model.loss(batch)[0], layer.bias)[0].isfinite().all()


def test_self_play_settles_at_an_uneven_equilibrium():
    model = PPO(lr=2e-3, rollout_steps=32, num_minibatches=4, epochs=4, reference_every=10)
    fit(model, partial(Matrix, [[4, -1], [-1, 1]]), 40_000, num_envs=8, team_reward="own")
    chances = model.policy.probabilities_of(dict.fromkeys(Matrix.possible_agents, np.ones(1)))
    # The entropy bonus leans both towards an even split.
    assert chances[:, 0] == pytest.approx([2 / 7, 2 / 7], abs=0.08)


# Memory.


@pytest.mark.parametrize("sides", [None, {"ends": ["a", "c"], "middle": ["b"]}])
def test_learning_sees_each_decision_as_its_player_did(sides, monkeypatch):
    decide, acted, checked = Lineup.decide, [], []

    def noting(policy, observation, memory, deterministic):
        action, kept = decide(policy, observation, memory, deterministic)
        if policy is model.policy:
            log_probs = policy.appraise(observation, memory).distribution.log_probs(action)
            acted.append(log_probs[observation["observation.alive"]].flatten())
        return action, kept

    class Checking(PPO):
        def loss(self, batch):
            # The first rollout was collected before there were any statistics.
            if self.steps > 32:
                unrolled = self.unroll(batch).distribution.log_probs(batch["action"])[batch["valid"]]
                torch.testing.assert_close(unrolled, batch["log_probs"][batch["valid"]], atol=1e-12, rtol=0)
                checked.extend((unrolled - torch.cat(acted)).abs().amin(1).tolist())
            return super().loss(batch)

    monkeypatch.setattr(Lineup, "decide", noting)
    arguments = {"rollout_steps": 16, "sequence_length": 4, "num_minibatches": 1, "epochs": 1, "hidden_sizes": [8]}
    model = Checking(**arguments, recurrent=True, recurrent_size=4, orthogonal_init=False, lr=0.01)
    data = NORMALISED | {"frame_stack": 3, "game": POOL | {"sides": sides, "pool_share": 0.5}, "total_steps": 128}
    run(model, quiet_trainer(precision=64), env=partial(PlannedTurns, partial(random_steps, 0, True), "abc"), **data)
    assert 30 < len(checked) < 90
    assert max(checked) < 1e-12


def test_one_players_secret_never_reaches_anothers_choices_or_memory():
    policy, plays = run(PPO(recurrent=True, orthogonal_init=False), frame_stack=2, total_steps=0).policy, []
    for secret in range(2):
        turn, seen = (game := Turns(Secrets(secrets=[secret, 0]))).reset(3), {agent: [] for agent in SIDES}
        policy.reset()
        while turn.present:
            seat = SIDES.index(mover := turn.present[0])
            seen[mover].append(policy.probabilities_of(turn.observations)[seat])
            turn = game.step(policy.act(turn.observations))
            seen[mover] += [each[0, seat].flatten().numpy() for each in policy._own_memory.values()]
        plays.append(seen)
    assert np.array_equal(*(np.concatenate(each["player_1"]) for each in plays))
    # Its own last choice still depends on it.
    assert not np.allclose(*(each["player_0"][-1 - len(policy._own_memory)] for each in plays), atol=1e-6)


@pytest.mark.parametrize(
    ("players", "model", "data"),
    [(3, {"recurrent": True, "sequence_length": 8}, {}), (1, {}, {"frame_stack": 3}), (2, {}, {"frame_stack": 3})],
)
def test_each_player_learns_to_remember_its_own_secret(players, model, data):
    model = PPO(lr=5e-3, rollout_steps=32, num_minibatches=2, epochs=4, hidden_sizes=[16], **model)
    trainer = fit(model, partial(Secrets, players), 2560 * players, num_envs=8, eval_deterministic=True, **data)
    assert trainer.test(model, trainer.datamodule, verbose=False)[0]["test/return"] > 0.95


# Runs that stop and go on.


def saved_run(path, steps=-1, model=None, ckpt_path=None, **data):
    run(model, trainer := quiet_trainer(max_steps=steps), ckpt_path, **data)
    trainer.save_checkpoint(path)
    return read_checkpoint(path)


def is_same_run(*checkpoints):
    feeds = [each[KEY]["run"]["ranks"][0]["data"]["feed"] for each in checkpoints]
    return same_weights(*(each["state_dict"] for each in checkpoints)) and same_state(*(each["pool"] for each in feeds))


def test_a_run_keeps_its_frozen_checkpoint_once_the_file_is_gone():
    saved_run("rival.ckpt", model=PPO(**TINY, recurrent=True), frame_stack=2, total_steps=16)
    data = {"game": {"frozen": {"player_1": "rival.ckpt"}}}
    straight = saved_run("straight.ckpt", **data)
    saved_run("half.ckpt", 32, **data)
    Path("rival.ckpt").unlink()
    assert is_same_run(straight, saved_run("resumed.ckpt", ckpt_path="half.ckpt", **data))


def test_a_resume_says_that_a_scripted_players_memory_is_lost():
    data = {"game": {"frozen": {"player_1": Alternating()}}}
    saved_run("half.ckpt", 32, **data)
    with pytest.warns(UserWarning, match="what a scripted player remembers.*not exactly"):
        assert run(ckpt_path="half.ckpt", **data).steps == 64


def test_a_pool_goes_on_in_another_number_of_envs():
    saved_run("half.ckpt", 32, game=POOL)
    with pytest.warns(UserWarning, match="cannot be restored"):
        assert run(ckpt_path="half.ckpt", game=POOL, num_envs=4).steps == 64


def test_the_order_in_which_sides_are_listed_swaps_no_weights():
    straight = saved_run("straight.ckpt", game={"sides": SIDES})
    saved_run("half.ckpt", 32, game={"sides": SIDES})
    assert is_same_run(straight, saved_run("resumed.ckpt", ckpt_path="half.ckpt", game={"sides": SIDES[::-1]}))


def test_a_round_that_fails_leaves_no_trace_in_the_pool_or_the_curves():
    moves_left = [math.inf]

    class Failing(Secrets):
        def move(self, agent, action):
            moves_left[0] -= 1
            assert moves_left[0]
            return super().move(agent, action)

    def go(folder, ckpt_path=None):
        trainer = make_trainer(folder, logger=False, enable_progress_bar=False, log_every_n_steps=1000)
        game = POOL | {"frozen": {"player_2": coin}, "pool_share": 1.0}
        run(PPO(**TINY | {"rollout_steps": 16}), trainer, ckpt_path, env=partial(Failing, 3), game=game, total_steps=96)
        return {name: value for name, value in trainer.callback_metrics.items() if "return/" in name or "pool" in name}

    curves = go("straight")
    moves_left[0] = 63
    with pytest.raises(EnvError):
        go("failed")
    assert go("failed", "failed/last.ckpt") == curves
    assert len(curves) == 3
    assert is_same_run(*(read_checkpoint(f"{folder}/last.ckpt") for folder in ("straight", "failed")))


def test_a_second_fit_goes_on_with_the_pool_and_the_reference():
    arguments = TINY | {"reference_every": 3}
    straight, model = (
        run(PPO(**arguments), game=POOL),
        run(PPO(**arguments), first := quiet_trainer(max_steps=32), game=POOL),
    )
    quiet_trainer().fit(model, first.datamodule)
    assert same_weights(model, straight)


@pytest.mark.parametrize(("before", "after"), [(0, 0.3), (0.2, 0)])
def test_a_new_run_takes_the_weights_with_another_reference_and_other_frozen_sides(before, after):
    first = PPO(**TINY, reference_coef=before)
    saved_run("first.ckpt", model=first, game={"sides": SIDES, "frozen": {"player_1": "random"}})
    assert load_policy("first.ckpt").unlearned_seats == [1]
    (second := Keeping(**TINY, reference_coef=after)).load_weights("first.ckpt")
    run(second, game={"sides": SIDES, "frozen": {"player_0": "first.ckpt"}})
    assert [same_weights(*pair) for pair in zip(first.policy.sides, second.policy.sides, strict=True)] == [True, False]
    assert second.policy.unlearned_seats == []
    assert second.before[0].get("train/reference_kl") == (0 if after else None)


def test_a_pool_in_double_precision_resumes_exactly_against_a_single_precision_checkpoint():
    three = partial(Secrets, 3)
    saved_run("rival.ckpt", model=PPO(**TINY, recurrent=True), env=three, total_steps=16)
    data = {"env": three, "game": POOL | {"frozen": {"player_1": "rival.ckpt"}}, "frame_stack": 2}
    straight = run(trainer=quiet_trainer(precision=64), **data)
    run(trainer=(half := quiet_trainer(precision=64, max_steps=32)), **data)
    half.save_checkpoint("half.ckpt")
    assert same_weights(straight, run(trainer=quiet_trainer(precision=64), ckpt_path="half.ckpt", **data))


def test_a_game_gives_the_same_weights_with_workers():
    data = {"env": partial(Secrets, 3), "game": POOL | {"frozen": {"player_2": coin}}}
    assert same_weights(run(**data), run(num_env_workers=2, **data))


@pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
def test_a_compiled_game_agrees_with_an_eager_one():
    compiled, eager = (run(PPO(**TINY | {"compile": mode}), game={"sides": SIDES}) for mode in (True, False))
    assert all(update.compiled for update in compiled.updates.values())
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-5, rtol=1e-4)


def test_ranks_make_as_many_updates_though_their_players_decide_unequally_often():
    def learn(rank):
        # On one rank `b` hardly moves, and on the other every episode is two steps.
        env = partial(PlannedTurns, plan("ab" if rank else "a" * 70 + "b"))
        data = NORMALISED | {"env": env, "game": POOL | {"sides": ["a", "b"]}}
        # The budget cuts the second's rollout.
        models = PPO(**TINY), PPO(**TINY | {"rollout_steps": 4096}), PPO(**TINY, recurrent=True, sequence_length=4)
        for model in models:
            run(model, quiet_trainer(devices=2), **data)
        return [(model.state_dict(), [each.steps_taken for each in model.updates.values()]) for model in models]

    for (weights, updates), (other_weights, other_updates) in zip(*results(learn, seconds=120), strict=True):
        assert same_weights(weights, other_weights)
        assert updates == other_updates == [4, 4]


def test_a_cut_rollout_earns_updates_for_its_steps_and_not_for_its_episodes_ends():
    model = run(small("ppo", rollout_steps=4096, epochs=1), env="CartPole-v1", total_steps=128)
    assert model.updates["total"].steps_taken == 128 / 8


# Subclasses.


@pytest.mark.parametrize("sides", [None, SIDES])
def test_a_subclass_may_add_a_term_and_weights_to_the_loss(sides):
    class Counting(PPO):
        def build(self, spaces):
            super().build(spaces)
            self.guess = torch.nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss + masked_mean((self.guess - 1).square().expand_as(batch["reward"]), batch["valid"]), metrics

    model = run(Counting(**TINY, lr=0.01, lr_schedule="constant"), game={"sides": sides})
    assert model.guess.item() == pytest.approx(0.01 * 8 * len(sides or "1"), rel=0.1)


def test_a_subclass_may_put_an_update_of_its_own_before_ppos():
    class Twofold(PPO):
        def build(self, spaces):
            super().build(spaces)
            self.guess = torch.nn.Parameter(torch.zeros(()))

        def losses(self):
            return {"guess": lambda batch: (self.guess.square(), {})} | super().losses()

        def configure_optimizers(self):
            return [self.adam(self.guess), self.adam(self.policy)]

        def learn(self, round):
            super().learn(round)
            self.updates["guess"]({})

    model = run(Twofold(**TINY), env="CartPole-v1")
    assert {name: update.steps_taken for name, update in model.updates.items()} == {"guess": 4, "total": 8}
