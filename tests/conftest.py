import gc
import os
import re
import shutil

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ.pop("MLFLOW_TRACKING_URI", None)

from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytest_plugins = ["tests.commands"]
# Each takes several seconds, and varies what a quicker test covers. `scripts/test -m slow` runs them.
SLOW = [
    r"test_more_workers_are_advised_only",
    r"test_the_command_that_convert_suggests_runs",
    r"test_(an_update_is_traced_again_only|demonstrations_and_collected_steps_share_their_graphs)",
    r"test_a_run_leaves_torchmetrics_unfinished_and",
    r"test_(precision|bf16_computes_in_half|each_live_argument_acts).*[\[-](act|ddpg|distillation|tdmpc2?|tqc|wqmix)[\]-]",
    r"test_(values_bootstrap_through_a_time_limit|it_pays_now_to_earn_later).*tdmpc\]",
    r"test_a_chunk_starts_at_the_newest_observation_in_raw_units\[arguments1",
    r"test_a_backbone_gives_the_published_models_map_in_its_own_scale\[(?!ResNet|Dinov2M)",
    r"test_a_(best_score_of_sampled_play|games_(report|sweep)|lambda_is_asked_for_again|sweep_refuses_trials_that)",
    r"test_a_(resumed_run_keeps_a_frozen_checkpoint_that|run_keeps_its_game|wrong_game_gets_one_line)",
    r"test_a_(checkpoint_takes_only_the_seats|figure_that_a_game_cannot_give|teams_checkpoint_can_be_an_opponent)",
    r"test_an_opponent_that_cannot_play_is_refused.*\[game[^0]",
    r"test_(in_a_large_game_only_other_opponents.*\[data[^1]|short_rollouts_are_diagnosed)",
    r"test_a_networks_exploitability_is_openspiels_own\[(leduc|merged-with)",
    r"test_a_fresh_process_in_an_awkward_folder",
    r"test_a_graph_(draws_where_information|plays_a_board_game)",
    r"test_a_grid_survives_a_failing_trial",
    r"test_a_killed_sweep_leaves_no_process",
    r"test_a_lower_rate_follows_the_schedule.*\[(diffusion|tdmpc2)",
    r"test_a_notebook_class_comes_back_as_itself",
    r"test_a_run_interrupted_twice_ends_with_the_weights_of_a_straight_one\[slow",
    r"test_a_run_resumes_exactly_in_a_process_that_has_met_none_of_its_texts\[ppo",
    r"test_a_served_policy_takes_the_actors_key",
    r"test_a_stacked_policy_starts_alike_when_tested_and_exported",
    r"test_a_stock_trainer_launches_its_own_ranks",
    r"test_a_student_and_its_teacher_read_the_same_text",
    r"test_a_texts_vector_keeps_the_angles_of_the_models_mean_token\[(?!Bert)",
    r"test_a_wide_compiled_network_stays_equal",
    r"test_a_video_shows_each_move",
    r"test_agents_remember_and_play_different_parts\[(ippo|vdn|wqmix)",
    r"test_an_(mlflow_model_takes_the_text|onnx_file_holds_both|onnx_file_lists_the_vector_of_each_text)",
    r"test_an_mlflow_model_draws",
    r"test_an_ensemble_of_two_cameras_trains_and_is_exported",
    r"test_an_estimate_reads_logs_as_a_policys_offsets",
    r"test_any_game_goes_to_onnx",
    r"test_baselines_are_reported_on_the_episodes",
    r"test_bit_flipping_is_learned_only_in_hindsight",
    r"test_both_weightings_find_the_payoff_of_eight\[(optimistic|.*-1\])",
    r"test_check_(and_controllers_get_the_text|lists_the_tasks)",
    r"test_compiled_and_eager_updates_agree\[(?!a2c|ppo)",
    r"test_each_preset_fits_resumes_and_tests",
    r"test_every_algorithm_holds_a_frozen_backbone.*\[(?!tdmpc\])",
    r"test_every_algorithm_reads_an_envs_text\[(?!qmix|dreamerv3)",
    r"test_every_kind_of_policy_loads_and_acts\[act",
    r"test_fake_gpus_train_with_workers",
    r"test_go1_trains_resumes_and_exports",
    r"test_infos_arrive_even_with_entries",
    r"test_it_keeps_two_modes_apart",
    r"test_(ranks_agree_and_resume_exactly|a_resume_on_the_cpu_is_exact)\[(qmix|td3|xqc)",
    r"test_(ranks_agree_and_resume_exactly|the_other_kinds_of_policy_pass_the_check)\[(bc|iql)",
    r"test_iql_weighs_two_actions_by_their_advantage_in_any_units\[(1\]|0)",
    r"test_it_remembers$",
    r"test_it_resumes_with_its_optimiser_and_open_episodes\[(?!0\.1\.0|.*-(dqn|mappo|sac.*|ppo-(game|text))\])",
    r"test_(it_acts_as_it_did\[.*pretrained|a_run_is_sent_reported_and_extended_in_its_own_folder\[(?!0\.1\.0))",
    r"test_its_command_starts_the_run",
    r"test_local_mode_warns_and_runs_in_this_process\[.*-[01]",
    r"test_no_ending_loses_a_round_or_changes_the_result\[(diffusion|ppo)",
    r"test_no_rank_outlives_a_killed_first_one",
    r"test_no_steps_is_a_dry_run_that_builds_each_trial",
    r"test_offsets_go_to_onnx",
    r"test_one_run_survives_ctrl_c_sigterm_and_sigkill",
    r"test_offline_learners_and_an_estimate_tell_the_tasks_apart\[iql",
    r"test_only_the_first_of_two_ranks_draws",
    r"test_ranks_agree_and_resume_exactly\[(act|ddpg|diffusion|distillation|dreamerv3|td3|tdmpc|tqc|wqmix)",
    r"test_ranks_agree_in_hindsight",
    r"test_ranks_(know_each_others_texts|tune_a_backbone)",
    r"test_rows_hold_the_offsets_that_moved_the_env\[workers",
    r"test_runs_start_at_once_on_a_database_whose_first_creator",
    r"test_team_values_bootstrap_through_truncation\[model1",
    r"test_the_command_groups_real_runs",
    r"test_the_command_line_reports_another_ranks_error_once",
    r"test_the_command_line_says_everything_once",
    r"test_the_critics_that_a_checkpoint_lacks_start_from_its_backbone\[0\]",
    r"test_the_example_algorithm_compiles_and_agrees_on_two_ranks",
    r"test_the_example_subclass_can_be_swept",
    r"test_the_command_line_tests_a_checkpoint_whose_source_is_gone",
    r"test_the_other_critics_learn_from_prioritised_replay",
    r"test_the_policy_depends_on_the_tasks_knows_them_and_learns_more\[act",
    r"test_the_other_kinds_of_policy_pass_the_check\[(act|distillation|dreamerv3|tdmpc|wqmix)",
    r"test_the_tensor_form_of_any_game.*\[(one side|parallel|tuples)",
    r"test_training_gives_the_same_weights_for_any_number_of_workers\[3",
    r"test_two_cameras_with_no_env_on_two_ranks",
    r"test_two_folders_share_a_search_through_its_storage",
    r"test_workers_send_their_texts",
    r"test_(a_worker_that_is_lost_ahead|an_env_with_state_of_its_own_is_saved|an_overlapped_run_that_fails)",
    r"test_a_(stopped_sweep_goes_on|new_process_acts_the_same|sum_cannot_represent|gru_solves_a_masked_memory_task\[a2c)",
    r"test_a_checkpoint_resumes_with_another_number_of_w",
    r"test_(both_weightings_find|ranks_adapt_one_rate|validation_logs_a_picture|workers_change_nothing_and_a_callback)",
    r"test_(it_pays_now_to_earn_later|values_bootstrap_through_a_time_limit.*terminated-1).*tdmpc2\]",
    r"test_each_live_argument_acts.*\[(diffusion|dreamerv3|iql)",
    r"test_every_item_is_equally_likely_to_be_held\[True-windows",
    r"test_lightnings_callbacks_are_trusted.*\[(ModelCheckpoint-|lightning)",
    r"test_nested_spaces_keep_their_keys_offsets_and_bounds",
    r"test_ranks_agree_and_resume_exactly\[(a2c|dqn)",
    r"test_the_other_kinds_of_policy_pass_the_check\[(diffusion|xqc)",
    r"test_training_gives_the_same_weights_for_any_number_of_workers\[1",
    r"test_values_bootstrap_through_a_time_limit_and_not_through_a_termination\[terminated-1\]",
    r"test_bf16_computes_in_half.*\[(a2c|diffusion|dqn|dreamerv3|iql|qmix|td3|xqc)-",
    r"test_learning_reads_nothing_back_from_the_device\[(a2c|ddpg|tdmpc|tqc|wqmix)\]",
    r"test_(precision.*-|each_live_argument_acts.*\[)(a2c|bc|td3|xqc)\]",
    r"test_a_(preempted_job_requeues|run_whose_worker_died_resumes|request_is_granted_if_its_total_fits\[4)",
    r"test_(agents_remember_and_play_different_parts\[qmix|each_row_holds_one_kind_of_result)",
    r"test_(a_whole_round_waits_once\[(a2c|td3|xqc)|no_illegal_action_in_warm_up.*\[a2c)",
    r"test_(no_ending_loses_a_round|a_default_run_prints_no_warning|a_restart_by_torchrun|every_kind_of_policy_loads)",
    r"test_(the_privileged_group_moves_the_value.*\[ppo|ranks_agree_and_resume_exactly\[sac|offline_page)",
    r"test_(a_lost_worker_is_reported.*\[(hang|exit)|lightnings_callbacks_are_trusted.*\[ModelCheckpoint)",
    r"test_a_network_that_was_weighed_first.*\[(?!ppo|sac|dreamerv3|diffusion)",
    r"test_(precision.*-|each_live_argument_acts.*\[)(diffusion|iql|qmix)\]",
    r"test_a_(compiled_recording_follows.*\[xqc|new_rate_lasts_through_a_resume.*\[64)",
    r"test_on_policy_algorithms_learn_every_kind_of_action.*a2c",
    # Learning a game.
    r"test_a_compiled_game_agrees",
    r"test_a_game_gives_the_same_weights_with_workers",
    r"test_a_new_run_takes_the_weights_with_another_reference",
    r"test_a_pool_(goes_on_in_another_number|in_double_precision)",
    r"test_a_replayed_run_ends_where_one_in_torch_does\[game",
    r"test_a_round_that_fails_leaves_no_trace_in_the_pool",
    r"test_a_run_keeps_its_frozen_checkpoint",
    r"test_a_second_fit_goes_on_with_the_pool",
    r"test_each_player_learns_to_remember_its_own_secret",
    r"test_learning_sees_each_decision_as_its_player_did\[sides",
    r"test_one_sides_entry_may_be_normalised",
    r"test_opposed_rewards_are_warned_of\[mpe",
    r"test_players_read_text",
    r"test_ranks_make_as_many_updates",
    r"test_self_play_settles_at_an_uneven_equilibrium",
    r"test_separate_networks_learn_from_their_own_rewards",
    r"test_the_order_in_which_sides_are_listed",
    r"test_the_sides_that_see_pictures",
    r"test_unlike_agents_train_and_each_then_plays_legally_by_itself\[sides",
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Run each test in a folder of its own, seeded, and with `tests` importable by its subprocesses."""
    from rl_lightning.randomness import seed_globals

    seed_globals(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture(scope="session", autouse=True)
def known_plugins():
    """Each Trainer would read every installed package's entry points again, which takes as long as a small fit."""
    from lightning.fabric.utilities import registry

    registry.entry_points = cache(registry.entry_points)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from rl_lightning.runtime.tracking.store import Store, sqlite_uri

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    Store(sqlite_uri(path)).connect()
    return path


@pytest.fixture
def database(empty_database):
    """Spares a test the migrations."""
    return Path(shutil.copy(empty_database, "mlflow.db")).absolute()


def pytest_itemcollected(item):
    if re.match("|".join(SLOW), item.name):
        item.add_marker("slow")


def pytest_collection_finish():
    # Otherwise every full collection walks through all of torch.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
