"""A `Game` on the command line, in saved configs, and in sweeps and reports."""

import csv
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from rl_lightning import PPO, EnvDataModule, Game, load_policy, make_trainer
from rl_lightning.studies import chart
from tests.games.players import KUHN, RPS

SMALL = "--model PPO --model.hidden_sizes [8] --model.rollout_steps 16 --model.epochs 1 --model.compile false"
SMALL += " --data.num_envs 2 --data.total_steps 32 --data.val_every 32 --data.val_episodes 2 --data.test_episodes 2"
QUIET = "--trainer.logger false"
ROCK = "tests.games.players.rock"


def opponents_in(path):
    return {(row["opponent"], row["seat"]) for row in csv.DictReader(Path(path).read_text().splitlines())}


def test_null_gives_a_seat_that_a_config_froze_back_to_the_learner(cli):
    Path("turn.yaml").write_text(yaml.safe_dump({"data": {"env": RPS, "game": {"frozen": {"player_1": "random"}}}}))
    command = f"fit --config turn.yaml {SMALL} {QUIET} --run_dir run --data.game.frozen.player_0 random"
    assert "set that one to null" in cli(command)[2]
    code, _, err = cli(f"{command} --data.game.frozen.player_1 null")
    assert code == 0, err
    assert load_policy("run/last.ckpt").unlearned_seats == [0]
    code, _, err = cli("fit --ckpt_path run/last.ckpt --data.total_steps 64")
    assert code == 0, err


def test_flags_and_yaml_give_the_same_game(resolved):
    game = {"sides": ["player_0", "player_1"], "frozen": {"player_1": "random"}, "opponents": {"a": ROCK, "b": "self"}}
    Path("game.yaml").write_text(yaml.safe_dump({"data": {"game": game}}))
    flags = "--data.game.sides [player_0,player_1] --data.game.frozen '{player_1: random}'"
    flagged = resolved(f"{flags} --data.game.opponents.a {ROCK} --data.game.opponents.b self")["data"]["game"]
    assert flagged == resolved("--config game.yaml")["data"]["game"]
    assert Game(**flagged) == Game(**game)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.game.side player_0", "Did you mean 'sides'"),
        ("--data.game.sides player_0", "player_1 on no side"),
        ("--data.game.frozen random", "frozen must be a mapping"),
        ("--data.game.frozen.playr_1 random", "Did you mean 'player_1'"),
        ("--data.game.frozen.player random", "none would learn"),
        ("--data.game.opponents my_module.minimax", "Cannot import 'my_module'"),
        ("--data.game.pool_every 5", "no pool"),
    ],
)
def test_a_wrong_game_gets_one_line(refused, flags, cause):
    assert cause in refused(f"fit {SMALL} {QUIET} --data.env {KUHN} {flags}")


def test_a_run_keeps_its_game_and_imports_its_players_only_on_trust(cli, refused):
    game = f"--data.game.sides [player_0,player_1] --data.game.frozen.player_1 {ROCK}"
    assert cli(f"fit {SMALL} {QUIET} --data.env {RPS} --run_dir run {game}")[0] == 0
    saved = yaml.safe_load(Path("run/config.yaml").read_text())["data"]["game"]
    assert saved == {"sides": ["player_0", "player_1"], "frozen": {"player_1": ROCK}}
    assert f"{ROCK} (data.game.frozen.player_1)" in refused("test --ckpt_path run/best.ckpt", code=1)
    assert cli("fit --ckpt_path run/last.ckpt --data.total_steps 64 --trust_checkpoint")[0] == 0
    assert cli(f"test --ckpt_path run/best.ckpt {QUIET} --data.game.frozen null --data.game.opponents random")[0] == 0
    assert opponents_in("run/test_episodes.csv") == {("random", "player_0")}


def test_a_resumed_run_keeps_a_frozen_checkpoint_that_is_gone(cli):
    assert cli(f"fit {SMALL} {QUIET} --data.env {RPS} --run_dir old --data.total_steps 0")[0] == 0
    assert cli(f"fit {SMALL} {QUIET} --data.env {RPS} --run_dir run --data.game.frozen.player_1 old/best.ckpt")[0] == 0
    Path("old/best.ckpt").unlink()
    assert cli("fit --ckpt_path run/last.ckpt --data.total_steps 64")[0] == 0


def test_a_lambda_is_asked_for_again_and_the_rest_of_the_game_is_kept(cli, refused):
    game = Game(sides=["player_0", "player_1"], opponents=[lambda observation: 0])
    make_trainer("run", logger=False).fit(PPO(), EnvDataModule(RPS, total_steps=0, test_episodes=1, game=game))
    assert "Set game.opponents again" in refused(f"test --ckpt_path run/best.ckpt {QUIET}")
    assert cli(f"test --ckpt_path run/best.ckpt {QUIET} --data.game.opponents {ROCK}")[0] == 0
    assert opponents_in("run/test_episodes.csv") == {("rock", "player_0"), ("rock", "player_1")}


def test_a_best_score_of_sampled_play_does_not_compete_with_one_of_best_moves(cli):
    assert cli(f"fit {SMALL} {QUIET} --data.env {KUHN} --run_dir run")[0] == 0
    assert cli("fit --ckpt_path run/last.ckpt --data.total_steps 64 --data.eval_deterministic true")[0] == 0
    assert Path("run/best-32.ckpt").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.env openspiel/connect_four --data.game.opponents self", "Self-play's return"),
        (
            f"--data.env {KUHN} --grid.data.env [{KUHN},openspiel/connect_four]",
            "Only some trials have an exploitability",
        ),
    ],
)
def test_a_sweep_refuses_trials_that_it_cannot_rank(refused, flags, cause):
    assert cause in refused(f"sweep {SMALL} {flags}")


def test_a_games_sweep_takes_the_least_exploitable_trial(cli, database):
    code, out, err = cli(f"sweep {SMALL} --data.env {KUHN} --seeds [0] --grid.model.lr [1e-4,0.3] --run_dir s --jobs 1")
    assert code == 0, err
    scores = [float(row["score"]) for row in csv.DictReader(Path("s/trials.csv").read_text().splitlines())]
    assert scores[0] == pytest.approx(0.458, abs=0.01)
    assert f"Trial {scores.index(min(scores))} is the best, with val/exploitability" in out
    assert cli("report --metric exploitability")[1].count("test of best.ckpt") == 2


def test_a_games_report_sets_opponents_apart_and_joins_defaults_that_are_spelt_out(cli, database):
    spelt = "--data.eval_deterministic false --data.team_reward own --model.entropy_coef 0.1"
    for flags in ("", f"--seed_everything 1 {spelt}", f"--data.game.opponents {ROCK}"):
        assert cli(f"fit {SMALL} --data.env {KUHN} {flags}")[0] == 0
    assert cli(f"test --policy random --data.env {KUHN} --data.test_episodes 2")[0] == 0
    assert cli("report")[0] == 0
    rows = csv.DictReader(Path("report/scores.csv").read_text().splitlines())
    assert [(row["task"], row["method"], row["seeds"]) for row in rows if row["task"] != "all tasks"] == [
        (KUHN, "Baseline, random", "1"),
        (KUHN, "PPO", "2"),
        (f"{KUHN} game.opponents=['{ROCK}']", "PPO", "1"),
    ]


@pytest.mark.parametrize(("metric", "left_out"), [("exploitability", "10"), ("losses", "10"), ("return", "0")])
def test_a_crowded_chart_leaves_out_the_worst_method(metric, left_out):
    curves = {str(score): (None, SimpleNamespace(iqm=[score])) for score in range(chart.MAX_METHODS + 1)}
    assert curves.keys() - set(chart._best(curves, metric)) == {left_out}
