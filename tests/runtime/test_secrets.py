"""No uploaded copy holds a secret, and its mark never passes for one."""

from pathlib import Path

import pytest

from rl_lightning import A2C, ConfigError, EnvDataModule, make_trainer
from rl_lightning.masking import MASK, masked
from tests.probes import Constant


@pytest.mark.parametrize(
    "value",
    [
        {"apiKey": "hidden"},
        {"credentials": {"user": "hidden"}},
        {"headers": {"X-Auth-Token": "hidden"}},
        {"openai_key": "sk-hidden0123456789"},
        {"db_password": b"hidden"},
        ["--token", "hidden"],
        "s3://id:hidden/too@bucket/a",
        "https://host/a?b=1&sig=hidden",
        "Server=a;Pwd=hidden;",
        "raised with kwargs ({'api_key': 'hidden one'})",
        "Authorization: Bearer hidden",
    ],
)
def test_secrets_are_masked_once(value):
    safe = masked(value)
    assert ("hidden" in str(safe), MASK in str(safe), masked(safe)) == (False, True, safe)


def test_what_only_sounds_like_one_stays():
    value = {"obs_key": "state", "secret": 7, "num_tokens": 5000, "pad_token": "<pad>", "password_file": "a.txt"}
    value |= {"api_key": None, "auth": False, "url": "http://host:80/a@b", "note": "shelf -> bin"}
    assert masked(value) is value


class Remote(Constant):
    def __init__(self, api_key, address):
        super().__init__()


def test_a_run_uploads_none_and_keeps_its_own(refused, database):
    kwargs = {"api_key": "hidden-key", "address": "sim://me:hidden-word@arm"}
    trainer = make_trainer("run", enable_progress_bar=False)
    trainer.fit(A2C(hidden_sizes=[2]), EnvDataModule(Remote, env_kwargs=kwargs, total_steps=5, val_every=0))
    trainer.logger.set_tag("cause", "Refused hidden-key and hidden-word")
    trainer.logger.log_artifact("run", "all")
    trainer.logger.finalize("failed")
    uploaded = [path for path in Path("mlruns").rglob("*") if path.is_file()]
    assert {"config.yaml", "best.ckpt", "last.ckpt"} <= {path.name for path in uploaded}
    assert [path for path in [Path("mlflow.db"), *uploaded] if b"hidden-" in path.read_bytes()] == []
    assert all(b"hidden-key" in Path("run", name).read_bytes() for name in ("config.yaml", "best.ckpt"))

    copy = Path("mlruns", trainer.logger.run_id, "artifacts")
    assert "env_kwargs.api_key was masked" in refused(f"test --ckpt_path {copy}/best.ckpt --trust_checkpoint")
    assert "address was masked" in refused(f"fit --config {copy}/config.yaml --data.env_kwargs.api_key mine")
    with pytest.raises(ConfigError, match="masked"):
        EnvDataModule(Remote, env_kwargs=masked(kwargs))
