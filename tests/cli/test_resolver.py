import re
from pathlib import Path

import pytest

from tests.conftest import ROOT


def test_layers_apply_from_left_to_right(resolved):
    Path("a.yaml").write_text("model: {gamma: 0.5}\ndata: {num_envs: 3}\ntrainer:\n")
    config = resolved("--data.num_envs 2 --trainer.max_steps 9 -c ppo/cartpole --config=a.yaml --model.gamma=0.25")
    assert config["model"]["init_args"]["gamma"] == 0.25
    assert (config["data"]["env"], config["data"]["num_envs"]) == ("CartPole-v1", 3)
    assert config["trainer"] == {"max_steps": 9}
    assert config["seed_everything"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "model: {class_path: PPO, init_args: {gamma: 0.5}}",
        "model: {class_path: pPo, gamma: 5e-1}",
        "model: ppo\nmodel.gamma: '0.5'",
    ],
)
def test_spellings_of_a_model_agree(resolved, text):
    Path("a.yaml").write_text(text)
    assert resolved("--config a.yaml") == resolved("--model PPO --model.gamma 0.5")


def test_a_section_can_have_a_file_of_its_own(resolved):
    Path("data.yaml").write_text("env: Acrobot-v1")
    assert resolved("--config ppo/cartpole --data data.yaml")["data"]["env"] == "Acrobot-v1"


@pytest.mark.parametrize("count", ["1e6", "1000000.0", "1_000_000"])
def test_counts_are_whole_in_flags_and_files(resolved, count):
    Path("a.yaml").write_text(f"data: {{total_steps: {count}}}\ntrainer: {{val_check_interval: {count}}}")
    config = resolved(f"--config a.yaml --trainer.max_steps {count} --data.buffer.capacity {count}")
    counts = [*config["trainer"].values(), config["data"]["total_steps"]]
    assert repr([*counts, config["data"]["buffer"]["init_args"]["capacity"]]) == repr([1_000_000] * 4)


@pytest.mark.parametrize("text", ["123", "no", "1e3", "010", "[draft] one", "a: b #1"])
def test_names_and_tags_stay_text(resolved, text):
    config = resolved(f"--name '{text}' --tags.team.lead '{text}'")
    assert (config["name"], config["tags"]) == (text, {"team.lead": text})


@pytest.mark.parametrize(("text", "meaning"), [("auto", "auto"), ("true", True), ("False", False)])
def test_compile(resolved, text, meaning):
    assert resolved(f"--model a2c --model.compile {text}")["model"]["init_args"]["compile"] == meaning


def test_a_flag_adds_one_key_to_a_mapping(resolved):
    Path("a.yaml").write_text("data:\n  env_kwargs: {dt: 1e-3, id: '010', wind: {x: 1}}")
    data = resolved("-c a.yaml --data.env_kwargs.g 9.8 --data.env_kwargs.wind.y -2 --data.info_metrics.cost sum")[
        "data"
    ]
    assert data["env_kwargs"] == {"dt": 0.001, "id": "010", "wind": {"x": 1, "y": -2}, "g": 9.8}
    assert data["info_metrics"] == {"cost": "sum"}
    assert resolved("-c a.yaml --data.env_kwargs {} --data.env_kwargs.g 3")["data"]["env_kwargs"] == {"g": 3}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--data.buffer.capacity 1e5", "ReplayBuffer"),
        ("--data.buffer ReservoirReplayBuffer --data.buffer.capacity 1e5", "ReservoirReplayBuffer"),
        ("--config a.yaml --data.buffer reservoirreplaybuffer", "ReservoirReplayBuffer"),
    ],
)
def test_buffers(resolved, flags, name):
    Path("a.yaml").write_text("data.buffer: {class_path: PrioritizedReplayBuffer, capacity: 1e5, beta: 1}")
    buffer = resolved(flags)["data"]["buffer"]
    assert buffer["class_path"].endswith(f".{name}")
    assert buffer["init_args"]["capacity"] == 100_000
    assert "beta" not in buffer["init_args"]


def test_switching_the_algorithm_says_what_it_leaves_out(cli):
    code, out, err = cli("fit --model SAC --model.gamma 0.5 --model.tau 0.1 --model PPO --print_config")
    assert (code, err) == (0, "PPO does not take tau: left out.\n")
    assert "gamma: 0.5" in out


def test_wrappers_and_encoders_stay_data(resolved):
    Path("a.yaml").write_text("data: {wrappers: [my_a.A, {class_path: my_b.B, size: 1e2}]}")
    config = resolved(
        "-c a.yaml --data.wrappers+ my_c.C --data.wrappers.scale 0.5 "
        "--model PPO --model.encoder my_d.D --model.encoder.old 1 "
        "--model.encoder my_e.E --model.encoder.new 2"
    )
    assert config["data"]["wrappers"] == [
        "my_a.A",
        {"class_path": "my_b.B", "init_args": {"size": 100}},
        {"class_path": "my_c.C", "init_args": {"scale": 0.5}},
    ]
    assert config["model"]["init_args"]["encoder"] == {"class_path": "my_e.E", "init_args": {"new": 2}}


def test_a_printed_config_prints_itself_after_powershell_saved_it(cli):
    _, printed, _ = cli("fit -c ppo/cartpole --data.buffer.seed 1 --name 1e3 --trainer.callbacks Timer --print_config")
    Path("a.yaml").write_text(printed, encoding="utf-16", newline="\r\n")
    assert cli("fit --config a.yaml --print_config") == (0, printed, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  total_step: 5", "line 2: Unknown key 'data.total_step'. Did you mean 'total_steps'?"),
        ("model:\n  init_args:\n    gama: 1", "line 3: Unknown key 'model.gama'. Did you mean 'gamma'?"),
        ("model:\n  num_envs: 2", "line 2: Unknown key 'model.num_envs'. Did you mean 'data.num_envs'?"),
        ("model:\n  init_arg: {}", "line 2: Unknown key 'model.init_arg'. Did you mean 'init_args'?"),
        ("\ntraner: {}", "line 2: Unknown key 'traner'. Did you mean 'trainer'?"),
        ("model:\n  gamma: 2", "line 2: gamma must be between 0 and 1, not 2.0."),
        ("data:\n  num_envs: [2]", "line 2: data.num_envs must be a whole number, not [2]."),
        (
            "model:\n  init_args: {lr: 1}\n  lr: 2",
            "line 3: 'lr' is set in init_args too. Keep one of the two.",
        ),
    ],
)
def test_a_mistake_in_a_file_names_its_line(refused, text, message):
    Path("a.yaml").write_text(text)
    assert refused("fit --config ppo/cartpole --config a.yaml") == f"a.yaml, {message}\n"


def test_the_manuals_example_resolves(resolved):
    manual = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    Path("a.yaml").write_text(re.search("```yaml\n(.*?)```", manual, re.DOTALL)[1])
    config = resolved("--config a.yaml")
    assert config["data"]["buffer"]["init_args"]["capacity"] == 50_000
    assert config["trainer"]["callbacks"][0]["init_args"]["stopping_threshold"] == 475
