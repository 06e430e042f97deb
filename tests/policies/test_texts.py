"""An env's text reaches every algorithm, and stays with its policy."""

import json
from functools import partial

import gymnasium as gym
import lightning as L
import mlflow
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from rl_lightning import (
    PPO,
    ConfigError,
    EnvDataModule,
    check,
    collect,
    export_onnx,
    load_policy,
    log_policy,
    make_policy,
    rollout,
)
from rl_lightning.envs import texts
from rl_lightning.envs.spaces import Spaces
from rl_lightning.networks.text import word_vector
from rl_lightning.policies import texts as reading
from tests.data.demonstrations.writing import table_of
from tests.orders import ORDERS, Orders, TeamOrders
from tests.runtime.two_ranks import results
from tests.support import SMALL, fit, quiet_trainer, same_weights, score, small, small_data

X = np.zeros(1, np.float32)
# Every episode has a new one.
ENDLESS = partial(Orders, ["left {}", "right {}"])


def train(name, env=Orders, ckpt_path=None, arguments=None, trainer=None, **data):
    L.seed_everything(0, verbose=False)
    trainer = trainer or quiet_trainer()
    data = small_data(name, env=env, **{"total_steps": 48} | data)
    trainer.fit(small(name, **arguments or {}), data, ckpt_path=ckpt_path)
    return trainer


def saved(trainer):
    trainer.save_checkpoint("policy.ckpt")
    return load_policy("policy.ckpt")


def test_ppo_learns_to_obey_and_its_policy_refuses_other_orders():
    trainer = fit(PPO(rollout_steps=32, batch_size=64, lr=3e-3, epochs=4), Orders, 768, num_envs=4, test_episodes=12)
    assert score(trainer) == 3
    policy = saved(trainer)
    assert [policy.act({"order": order, "x": X}) for order in ORDERS] == [0, 1, 0]
    assert policy.act_batch({"order": ORDERS, "x": np.zeros((3, 1))}).tolist() == [0, 1, 0]
    assert policy.act_batch({"order": f"{ORDERS[1]}\n", "x": np.zeros((2, 1))}).tolist() == [1, 1]
    with pytest.raises(ConfigError, match=r"never learned from the text 'jump'.*text_encoder.*向左走 ←"):
        policy.act({"order": "jump", "x": X})
    with pytest.raises(ConfigError, match="order must be text, but is 1"):
        policy.act({"order": 1, "x": X})


@pytest.mark.parametrize(
    "name", [name for name in SMALL if name not in ("distillation", "diffusion", "act", "bc", "iql")]
)
def test_every_algorithm_reads_an_envs_text(name):
    env = {"Pendulum-v1": partial(Orders, continuous=True), "CartPole-v1": Orders}.get(SMALL[name][2], TeamOrders)
    policy = saved(train(name, env, frame_stack=2, total_steps=32))
    assert policy.texts.known == set(ORDERS)
    assert len(rollout(env(), policy, seed=0)) == 3


def test_a_student_and_its_teacher_read_the_same_text():
    train("ppo").save_checkpoint("teacher.ckpt")
    assert saved(train("distillation", arguments={"teacher": "teacher.ckpt"})).texts.known == set(ORDERS)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_run_resumes_exactly_in_a_process_that_has_met_none_of_its_texts(name):
    whole = train(name, ENDLESS, frame_stack=3, total_steps=64)
    train(name, ENDLESS, trainer=(half := quiet_trainer(max_steps=32)), frame_stack=3, total_steps=64)
    half.save_checkpoint("half.ckpt")
    texts.forget_texts()
    resumed = train(name, ENDLESS, "half.ckpt", frame_stack=3, total_steps=64)
    assert same_weights(whole.lightning_module, resumed.lightning_module)
    assert whole.lightning_module.policy.texts.known == resumed.lightning_module.policy.texts.known


def test_workers_send_their_texts():
    texts.forget_texts()
    assert same_weights(*(train("dqn", ENDLESS, num_env_workers=count).lightning_module for count in (1, 0)))


def test_ranks_know_each_others_texts():
    def run(rank):
        model = train("dqn", partial(Orders, [f"rank {rank}"]), trainer=quiet_trainer(devices=2)).lightning_module
        return model.state_dict(), model.policy.texts.known

    (first, known), (second, also_known) = results(run)
    assert same_weights(first, second)
    assert known == also_known == {"rank 0", "rank 1"}


def test_a_text_costs_a_row_eight_bytes_and_is_read_once(monkeypatch):
    read = []
    monkeypatch.setattr(reading, "word_vector", lambda text: read.append(text) or word_vector(text))
    assert train("dqn", arguments={"n_step": 1}).datamodule.buffer.sample(4)["observation.order"].nbytes == 4 * 2 * 8
    assert sorted(read) == sorted(ORDERS)


def test_a_text_of_evaluation_alone_is_scored_and_named_but_not_learned(caplog):
    trainer = train("dqn", eval_env=partial(Orders, ["jump"]), val_every=16)
    assert 0 <= score(trainer) <= 3
    assert "texts that training never did, and `act` will refuse: 'jump'" in caplog.text
    assert saved(trainer).texts.known == set(ORDERS)


@pytest.mark.parametrize("common", [0, 3], ids=["spread", "bunched"])
def test_new_wording_must_mean_one_task_whatever_the_encoders_scale(caplog, common):
    def encoder(text):
        vector = sum(map(word_vector, text.lower().split())) / len(text.split()) ** 0.5 + common * word_vector("all")
        return 4 * vector / np.linalg.norm(vector)

    policy = make_policy("dqn", Orders, hidden_sizes=[4])
    policy.texts.use(encoder)
    policy.texts.known = {"push block left", "Push block left", "push block right", "open drawer"}
    values = [
        policy.action_values_of({"order": order, "x": X}) for order in ["push it right"] * 2 + ["push block right"]
    ]
    assert np.ptp(values, 0).max() == 0
    assert caplog.messages == ["The policy takes 'push it right' for its task 'push block right'."]
    assert policy.texts.taken_for("block left").lower() == "push block left"
    doubts = {"make me a sandwich": "is near none", " ": "is near none"}
    doubts |= {"push block": "could mean", "push block left or right": "could mean"}
    for order, doubt in doubts.items():
        for use in (policy.texts.vector, lambda order: policy.act({"order": order, "x": X})):
            with pytest.raises(ConfigError, match=f"which {doubt}.*It knows"):
                use(order)
    # As an evaluation reads them.
    policy.as_tensors({"observation.order": texts.keys_of(["push block", "push it right"])})
    assert policy.texts.unknown == {"push block"}


def test_an_env_that_makes_its_texts_up_has_none_refused(monkeypatch):
    monkeypatch.setattr(reading, "FEW_TEXTS", 4)
    assert saved(train("ppo", ENDLESS)).act({"order": "left 7", "x": X}) in (0, 1)


def test_word_order_and_every_word_count_and_shared_words_bring_texts_near():
    first, swapped, other = map(word_vector, ["put red on blue", "put blue on red", "open a heavy door"])
    assert np.linalg.norm(first - swapped) > 2
    assert first @ swapped > 8 > 3 > first @ other
    # Saved weights were learned for these codes.
    assert word_vector("go left")[:3] == pytest.approx([-0.3204, -0.0884, 0.0884], abs=1e-4)


def test_a_vector_envs_texts_and_minigrids_missions_are_read():
    class MissionSpace(gym.Space):
        ordered_placeholders = (["red", "blue"],)

    found = Spaces.of(spaces.Dict(mission=MissionSpace()), spaces.Discrete(2))
    assert list(map(str, found.observation.entries)) == ["observation.mission: text"]
    assert saved(train("ppo", lambda: gym.vector.SyncVectorEnv([Orders] * 2))).texts.known == set(ORDERS)


def test_check_and_controllers_get_the_text_itself_and_collect_records_it():
    assert "向左走 ←" in str(check(Orders, total_steps=1))
    returns = collect(EnvDataModule(Orders), lambda seen: int("right" in seen["order"]), "orders-v0", episodes=8)
    assert list(returns) == [3] * 8
    keys = table_of("orders-v0").columns["observation.order"]
    assert set(texts.texts_of(keys.tolist())) == set(ORDERS)


@pytest.mark.parametrize(("name", "env"), [("ppo", Orders), ("qmix", TeamOrders)])
def test_an_onnx_file_lists_the_vector_of_each_text(name, env):
    policy = saved(train(name, env, frame_stack=2))
    assert "float32[batch, 256]" in export_onnx(policy, "policy.onnx").values()
    listed = json.loads(onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map["texts"])
    assert listed == {order: policy.texts.vector(order).tolist() for order in ORDERS}
    with pytest.raises(ConfigError, match="never learned from the text 'jump'"):
        export_onnx(policy, "policy.onnx", texts=["jump"])


def test_an_mlflow_model_takes_the_text_itself(database):
    policy = saved(train("ppo"))
    model = mlflow.pyfunc.load_model(log_policy("policy.ckpt"))
    given = {"observation.order": np.array(ORDERS), "observation.x": np.zeros((3, 1), np.float32)}
    assert model.predict(given).tolist() == [policy.act({"order": order, "x": X}) for order in ORDERS]
    with pytest.raises(ConfigError, match="never learned from the text 'jump'"):
        model.predict(given | {"observation.order": np.array(["jump"] * 3)})
