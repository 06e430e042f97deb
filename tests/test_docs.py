"""The manual's examples work as printed."""

import csv
import re
import runpy
import shlex
import sys
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback
from matplotlib.figure import Figure
from mlflow import MlflowClient

from rl_lightning import EnvDataModule, MLflowLogger, collect, export_onnx, load_policy, make_policy, make_trainer
from rl_lightning.cli import main
from rl_lightning.data.demonstrations.formats import open_recording
from rl_lightning.envs.workers import WorkerPool
from rl_lightning.estimation.fitting import Fitter
from rl_lightning.runtime.checkpoint import read_checkpoint
from tests.conftest import ROOT
from tests.data.demonstrations.writing import LENGTHS, write_zarr
from tests.probes import UNIT, Constant, Strict, check_action, small_hunt
from tests.runtime.two_ranks import results
from tests.support import bare_env, quiet_trainer, same_weights, small, small_data

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/writing-an-algorithm.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pytest.fixture
def guide(tmp_path, monkeypatch):
    Path("guide.py").write_text("\n".join(blocks(GUIDE, "python")))
    monkeypatch.syspath_prepend(tmp_path)


def fit(arguments):
    main(f"fit --data.env CartPole-v1 --data.num_envs 8 --data.val_every 0 {arguments}".split())


def test_the_example_algorithm_learns_and_resumes_exactly(guide):
    common = "--model guide.Reinforce --data.total_steps 24000 --trainer.logger false"
    fit(f"{common} --run_dir straight")
    fit(f"{common} --run_dir stopped --trainer.max_steps 8000")
    fit(f"{common} --ckpt_path stopped/last.ckpt --trainer.max_steps -1")
    assert same_weights(*(read_checkpoint(f"{run}/last.ckpt")["state_dict"] for run in ("straight", "stopped")))
    main("test --ckpt_path stopped/best.ckpt --trust_checkpoint --data.test_episodes 8 --trainer.logger false".split())  # noqa: SIM905
    returns = [
        float(row["return"]) for row in csv.DictReader(Path("stopped/test_episodes.csv").read_text().splitlines())
    ]
    assert sum(returns) / 8 > 100


def test_the_example_algorithm_compiles_and_agrees_on_two_ranks(guide, tmp_path):
    def run(rank):
        sys.path.append(str(tmp_path))
        model = import_module("guide").Reinforce(rollout_steps=8, compile=True)
        trainer = quiet_trainer(devices=2, strategy="ddp")
        with torch.compiler.set_stance(force_backend="aot_eager"):
            trainer.fit(model, EnvDataModule("CartPole-v1", num_envs=2, total_steps=96, val_every=0))
        return model.state_dict(), model.updates["total"].compiled

    (first, is_compiled), (second, _) = results(run)
    assert is_compiled
    assert same_weights(first, second)


def test_the_example_subclass_can_be_swept_and_logs_its_term(guide):
    short = "--model.rollout_steps 8 --data.env CartPole-v1 --data.total_steps 16 --data.val_episodes 1 --test false"
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs"
    main(f"sweep --model guide.SmallValues --grid.model.penalty [0.5] --seeds [0] --run_dir s {short} {logger}".split())
    assert "penalty: 0.5" in Path("s/best.yaml").read_text()
    assert "loss/size" in next(Path("logs").rglob("metrics.csv")).read_text()


@pytest.fixture
def run_a():
    """The finished run that the pages call `runs/a`."""
    trainer = make_trainer("runs/a", logger=False, enable_progress_bar=False)
    trainer.fit(small("sac"), small_data("sac", total_steps=24))
    Path("mine.yaml").write_text("data: {num_envs: 2}")
    Path("plant.yaml").write_text(blocks(ROOT / "docs/offline.md", "yaml")[0])
    Path("runs/plant").symlink_to("a")


@pages_with("bash")
def test_commands_resolve(page, run_a, cli):
    for line in re.findall(r"^rl-lightning (?!sync|presets)(.*)", "".join(blocks(page, "bash")), re.MULTILINE):
        code, _, error = cli(f"{shlex.join(shlex.split(line, comments=True))} --print_config")
        assert code == 0, f"{line}: {error}"


@pages_with("yaml")
def test_configs_resolve(page, cli):
    for block in blocks(page, "yaml"):
        Path("page.yaml").write_text(block)
        code, _, error = cli(f"{'sweep' if 'search:' in block else 'fit'} --config page.yaml --print_config")
        assert code == 0, error


class Robot:
    """Is unplugged after a few actions."""

    def __init__(self):
        self.env, self.sent = bare_env("pusht"), 0

    def observe(self):
        return self.env.reset(seed=self.sent)[0]

    def send(self, action):
        check_action(self.env.action_space, action)
        self.sent += 1
        if self.sent == 7:
            raise ConnectionAbortedError


def save(name, path="best.ckpt", **data_arguments):
    trainer = quiet_trainer()
    model = small(name, **{"noise_levels": 10} if name == "diffusion" else {})
    trainer.fit(model, small_data(name, total_steps=0, **data_arguments))
    trainer.save_checkpoint(path)


def run_page(stem, **given):
    """The names after each of a page's snippets. `given` is what the reader brings, and never an import."""
    after = []
    for block in blocks(ROOT / f"docs/{stem}.md", "python"):
        exec(block, given)
        after.append(SimpleNamespace(**given))
    return after


def test_every_page_with_python_has_a_test():
    """The README's is in test_public_api.py."""
    wanted = {f"test_{page.stem.replace('-', '_')}_page" for page in PAGES[1:] if blocks(page, "python")}
    assert wanted - globals().keys() == set()


def test_algorithms_page():
    (page,) = run_page("algorithms", env=bare_env("CartPole-v1"), observations=torch.zeros(3, 4))
    assert ([each.shape for each in page.logits], page.value.shape) == ([(3, 2)], (3,))


def test_buffers_page():
    rows, windows, _, restored = run_page("buffers", td_errors=-torch.full((256,), 3.0))
    assert rows.buffer.sample(8)["observation"].shape == (8, 2)
    assert set(map(tuple, windows.buffer.sample(64)["observation"].tolist())) == {(10, 11, 12), (11, 12, 12)}
    assert restored.buffer.state_dict()["masses"].tolist() == pytest.approx([3**0.6] * 2)


def test_checkpoints_page():
    make_trainer("runs/a", logger=False).fit(small("ppo"), small_data("ppo"))
    (page,) = run_page("checkpoints", model=small("ppo"), data=small_data("ppo", total_steps=128))
    assert (page.trainer.global_step, page.model.lr) == (128, 1e-4)
    assert same_weights(page.policy, page.model.policy)


def test_coming_from_page():
    _, ours = blocks(ROOT / "docs/coming-from.md", "python")
    exec(ours.replace("50_000", "256"), names := {})
    assert (names["trainer"].global_step, names["action"] in (0, 1)) == (256, True)


def test_configuration_page():
    cli = run_page("configuration")[0].cli
    assert (cli.model.gamma, cli.trainer.global_step) == (0.98, 512)


def test_demonstrations_page():
    save("sac")
    (page,) = run_page("demonstrations")
    assert len(page.returns) == 50
    assert open_recording("expert-v0").lengths == dict.fromkeys(range(50), 200)


def test_games_page():
    save("ppo", env="pettingzoo.classic.tictactoe_v3:env")
    playing, training, rating = blocks(ROOT / "docs/games.md", "python")
    exec(playing, names := {})
    assert (names["env"].agents, np.count_nonzero(names["env"].board.squares) >= 5) == ([], True)
    exec(training.replace("20_000", "512, val_every=0, test_episodes=8") + rating, names)
    results = [names["scores"][f"test/first_free/player_1/{name}"] for name in ("wins", "draws", "losses")]
    assert sum(results) == 1
    assert names["result"].ratings.keys() == {"policy", "random", "first_free"}


def test_language_and_vision_page():
    tasks = np.repeat(["pick up the cup", "open the door", "pick up the cup"], LENGTHS)
    env = partial(Strict, spaces.Dict(state=UNIT, task=spaces.Text(20)))
    save("sac", env=env, demonstrations=write_zarr(task=tasks, reward=np.ones(14)))
    _, page = run_page("language-and-vision", state=[1.0])
    assert page.session.run(None, page.inputs)[0][0] == pytest.approx(page.action, abs=1e-4)


def test_devices_page(monkeypatch):
    """The GPU is injected, so the Trainer is placed on it but cannot train."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(L.pytorch.accelerators.CUDAAccelerator, "is_available", lambda: True)
    (page,) = run_page("devices")
    assert page.trainer.strategy.root_device == torch.device("cuda", 0)
    # The last line makes a stock Trainer.
    assert not isinstance(page.trainer.logger, MLflowLogger)


class Solved(Constant):
    level = 0

    def step(self, action):
        return *super().step(action)[:4], {"success": True}


def test_environments_page():
    (page,) = run_page("environments")
    levels = []
    look = LambdaCallback(on_train_end=lambda trainer, _: levels.extend(trainer.datamodule.call("level")))
    data = EnvDataModule(Solved, num_envs=2, total_steps=30, val_every=10, val_episodes=1)
    quiet_trainer(callbacks=[page.Harder(), look]).fit(small("a2c"), data)
    assert levels == [3, 3]


def test_multi_agent_page():
    save("qmix")
    env = small_hunt()
    observations, _ = env.reset(seed=0)
    tensors = {"states": torch.ones(2, 128), "masks": torch.ones(2, 4, 9), "inputs": torch.ones(2, 4, 32)}
    acted, mixed = run_page("multi-agent", env=env, observations=observations, **tensors)
    assert list(acted.actions) == env.agents
    assert all(observations[agent]["action_mask"][action] for agent, action in acted.actions.items())
    assert (mixed.total_q.shape, mixed.utilities.shape) == ((2,), (2, 4, 9))


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_offline_page(cli, database, monkeypatch, is_whole):
    """The whole of it takes minutes, and must beat the operator by as much as it says."""
    page, heating = ROOT / "docs/offline.md", runpy.run_path(ROOT / "docs/examples/heating.py")
    heating["write_logs"](days=500 if is_whole else 10)
    Path("plant.yaml").write_text(blocks(page, "yaml")[0])
    shorter = {} if is_whole else {"fit": "--data.total_steps 10", "estimate": "--updates 50 --hidden_sizes [4]"}
    for line in re.findall(r"^rl-lightning (.*?)(?: +#.*)?$", blocks(page, "bash")[0], re.MULTILINE):
        code, _, error = cli(f"{line} {shorter.get(line.split()[0], '')}")
        assert code == 0, error
    if not is_whole:
        monkeypatch.setattr(Fitter, "steps", lambda *arguments, whole=Fitter.steps: whole(*arguments[:-1], 5))
    *_, names = run_page("offline")
    seen = {"observation.room": np.float32([18.5]), "observation.outside": np.float32([2]), "first": np.ones(1, bool)}
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {each.name: seen[each.name] for each in session.get_inputs()}
    assert session.run(None, inputs)[0][0] == pytest.approx(names.power, abs=1e-4)
    assert (names.result.left_out, names.thermostat.left_out) == (4 * names.result.episodes, 0)
    if is_whole:
        rng, discounts = np.random.default_rng(1), 0.9 ** np.arange(80)
        days = (heating["run_day"](lambda seen: names.policy.act(seen)[0], rng, 80) for _ in range(100))
        earned = np.mean([discounts @ [hour["profit"] for hour in day] for day in days])
        assert names.result.logged_value + 30 < names.result.value == pytest.approx(earned, abs=5)


def test_robot_learning_page():
    pusht = EnvDataModule("pusht", env_kwargs={"max_steps": 8})
    collect(pusht, make_policy("ppo", "pusht"), "pushes-v0", episodes=2)
    save("diffusion", env="pusht", demonstrations="pushes-v0")
    playing, *loops = blocks(ROOT / "docs/robot-learning.md", "python")
    exec(playing, names := {})
    assert len(names["trajectory"].actions) == 300
    assert (names["policy"].sampling_steps, names["untrained"].planner.horizon) == (10, 3)
    for loop in loops:
        # A robot's loop has no end of its own.
        with pytest.raises(ConnectionAbortedError):
            exec(loop, names | {"robot": Robot()})


def test_shipping_page():
    save("sac", "runs/a/best.ckpt")
    export_onnx(policy := load_policy("runs/a/best.ckpt"), "policy.onnx")
    batched, played, served = run_page("shipping")
    assert batched.rewards.shape == (8,)
    assert played.env.get_wrapper_attr("_elapsed_steps") == 200
    assert served.actions[0] == pytest.approx(policy.act([1, 0, 0]), abs=1e-5)


def test_studies_page():
    (page,) = run_page("studies")
    assert len(page.trajectory) > 100
    assert len(Path("test_episodes.csv").read_text().splitlines()) == 11


def test_tracking_page():
    _, page = run_page("tracking", figure=Figure())
    page.logger.finalize("success")
    client = MlflowClient(page.logger.store.uri)
    run = client.get_run(page.logger.run_id)
    assert (run.info.run_name, run.data.tags["group"]) == ("wide-critic", "critic")
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["values.png"]


def test_workers_page():
    (page,) = run_page("workers", MyEnv=lambda size: Constant(length=size))
    with closing(page.data.open_envs()) as envs:
        assert envs.call("length")[1] == [9] * 8
        assert isinstance(envs, WorkerPool)


def test_world_models_page():
    (page,) = run_page("world-models", env=bare_env("CartPole-v1"), features=torch.zeros(3, 1536))
    assert (page.distribution.sample().shape, page.value.shape) == ((3, 1), (3,))


def test_writing_an_algorithm_page():
    """The tests at the top train both algorithms."""
    first, second = run_page("writing-an-algorithm")
    assert first.Reinforce(rollout_steps=7).experience().steps == 7
    assert second.SmallValues(penalty=0.5).hparams["penalty"] == 0.5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
