import csv
from pathlib import Path

import numpy as np
import pytest

from rl_lightning import CheckpointError, ConfigError, Game, tournament
from rl_lightning.studies.ratings import fit_ratings
from tests.games.players import (
    KUHN,
    RPS,
    TIC_TAC_TOE,
    bets,
    by_rule,
    minimax,
    opinionated,
    paper,
    passes,
    rock,
    scissors,
)

SMALL = "--model PPO --model.hidden_sizes [8] --data.total_steps 0 --trainer.logger false --data.val_every 0"


def by_seat(result):
    return {score.seat: score for score in result.scores}


def test_three_points_in_four_are_a_lead_of_191():
    assert fit_ratings(np.array([[0, 25], [75, 0]]), added_draws=0) == pytest.approx([0, 190.85], abs=0.01)


def test_ratings_come_back_from_the_results_that_they_predict():
    ratings, games = np.array([0, 900, -300, 50.0]), np.array([[0, 5, 9, 2], [5, 0, 7, 1], [9, 7, 0, 3], [2, 1, 3, 0]])
    points = games / (1 + 10 ** (np.subtract.outer(ratings, ratings).T / 400))
    assert fit_ratings(points, added_draws=0) == pytest.approx(ratings, abs=0.01)


def test_rock_paper_and_scissors_are_rated_alike():
    result = tournament([rock, paper, scissors], RPS, episodes=3)
    assert result.ratings == pytest.approx({"rock": 0, "paper": 0, "scissors": 0}, abs=0.01)
    totals = [(each.opponent, each.wins, each.losses, each.mean_return) for each in result.scores[2::3]]
    assert totals == [("paper", 0, 6, -1), ("scissors", 6, 0, 1), ("scissors", 0, 6, -1)]


def test_a_clean_sweep_has_a_finite_rating_and_a_table():
    result = tournament({"R": rock, "P": paper}, "pettingzoo.classic.rps_v2:parallel_env", episodes=2)
    assert result.ratings == pytest.approx({"P": 400 * np.log10(4.5 / 0.5), "R": 0}, abs=0.01)
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert lines[3:8] == ["R P every seat 0 0 4 -15.000 0.000 15.000", "", "Player Rating", "P 382", "R 0"]


def test_uniform_play_at_tic_tac_toe_has_its_known_odds():
    first, second, _ = tournament(["random", "random"], TIC_TAC_TOE, episodes=600, num_envs=50).scores
    odds = np.array([first.wins + second.losses, first.draws + second.draws, first.losses + second.wins]) / 1200
    assert odds == pytest.approx([0.5849, 0.1270, 0.2881], abs=0.04)


def test_minimax_draws_with_itself_and_never_loses():
    itself, uniform, _ = tournament([minimax, minimax, "random"], TIC_TAC_TOE, episodes=8).scores[2::3]
    assert (itself.opponent, itself.wins, itself.draws, itself.losses) == ("minimax-2", 0, 16, 0)
    assert uniform.losses == 0 < uniform.wins


def test_both_seats_get_the_same_cards():
    first, second, both = tournament([bets, bets], KUHN, episodes=12).scores
    assert (first.wins, first.mean_return) == (second.losses, -second.mean_return)
    assert first.return_error == pytest.approx(np.std([2] * first.wins + [-2] * first.losses, ddof=1) / 12**0.5)
    assert first.return_error > both.return_error == both.mean_return == 0


def test_policies_sample_unless_told_not_to():
    players = [by_rule(RPS, lambda _: [0.4, 0.3, 0.3]), by_rule(RPS, lambda _: [0.3, 0.4, 0.3])]
    sampled, best = (tournament(players, RPS, episodes=16, deterministic=each).scores[-1] for each in (False, True))
    assert min(sampled.wins, sampled.draws, sampled.losses) > 0
    assert best.losses == 32


def test_at_a_table_of_three_each_plays_alone_in_turn():
    scores = by_seat(tournament({"bets": bets, "passes": passes}, "openspiel/kuhn_poker(players=3)", episodes=4))
    assert len(scores) == 7
    assert (scores["player_1"].wins, scores["player_1"].mean_return, scores["player_1"].opponent_return) == (4, 2, -1)
    assert (scores["all but player_1"].wins, scores["all but player_1"].mean_return) == (4, 0.5)
    assert scores["every seat"].wins == 24


def test_a_policys_sides_play_together():
    env, game = "openspiel/kuhn_poker(players=3)", Game(sides={"pair": ["player_0", "player_2"], "one": ["player_1"]})
    assert list(by_seat(tournament(["random", opinionated(env, game=game)], env, episodes=1))) == [
        *("pair", "one", "every seat")
    ]


@pytest.mark.parametrize(
    ("players", "env", "settings", "cause"),
    [
        (["random"], KUHN, {}, "number of players.* 2"),
        (["random"] * 33, KUHN, {}, "number of players.* 32"),
        ("random", KUHN, {}, "must be a list"),
        (["random"] * 2, KUHN, {"team_reward": "sum"}, "rewards of their own. Set team_reward to own"),
        (["random"] * 2, "CartPole-v1", {}, "two or more agents"),
        (["random", "self"], KUHN, {}, "The tournament has self"),
        (["random", "gone.ckpt"], KUHN, {}, "Cannot open the checkpoint gone.ckpt"),
        (["random", rock], TIC_TAC_TOE, {}, "rock played 0 as player_1, which is illegal"),
        (["random", by_rule(RPS, list)], KUHN, {}, "differ in their"),
    ],
)
def test_a_tournament_that_cannot_be_played_is_refused(players, env, settings, cause):
    with pytest.raises((ConfigError, CheckpointError), match=cause):
        tournament(players, env, **settings)


def test_the_command_rates_checkpoints_and_keeps_the_table(cli, refused):
    for name, flags in {"A": "--data.game.opponents tests.games.players.rock", "B": "--model.recurrent true"}.items():
        assert cli(f"fit {SMALL} --data.env {RPS} --run_dir {name} {flags}")[0] == 0
    rivals = "[B/best.ckpt, tests.games.players.rock, tests.games.players.paper]"
    code, out, err = cli(f"test --ckpt_path A/best.ckpt --rivals '{rivals}' --data.test_episodes 5")
    assert code == 0, err
    same = tournament(["A/best.ckpt", "B/best.ckpt", rock, paper], RPS, episodes=5)
    assert out == f"{same}\nThe table is in A/tournament.csv\n"
    *_, last = csv.DictReader(Path("A/tournament.csv").read_text().splitlines())
    assert (last["player"], last["losses"], float(last["rating"])) == ("rock", "10", same.ratings["rock"])
    assert set(same.ratings) == {"A-best", "B-best", "rock", "paper"}

    assert "--rivals" in refused("test --ckpt_path A/best.ckpt --ckpt_path B/best.ckpt")
    assert "is for test" in refused("fit --ckpt_path A/last.ckpt --rivals random")
    assert "would do nothing" in refused("test --ckpt_path A/best.ckpt --rivals random --data.game.opponents random")
    assert cli(f"test --policy random --rivals A/best.ckpt --data.env {RPS} --data.test_episodes 1")[0] == 0
    assert Path("tournament.csv").exists()
