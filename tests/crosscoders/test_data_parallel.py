import subprocess
import sys

import pytest
import torch

from crosscoders import Config, ConfigError, Crosscoder, train
from tests.crosscoders.planted import planted, same_bits

SCRIPT = """
import os, torch
from crosscoders import *
for kind in ("topk", "relu"):
    config = Config(kind=kind, **{settings})
    coder = train(torch.load("x.pt"), config, data_parallel=True, resume=kind)
    coder.save_pretrained(kind + os.environ["RANK"])
torch.distributed.destroy_process_group()
"""


def test_two_processes_train_the_dictionary_that_one_would(tmp_path):
    x, _ = planted()
    settings = {"latents": 48, "k": 3, "max_steps": 12, "batch_size": 101}
    settings |= {"precision": "float32", "device": "cpu"}
    torch.save(x, tmp_path / "x.pt")
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=settings))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "--local-addr=127.0.0.1", "script.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    for kind in ("topk", "relu"):
        first, second = (Crosscoder.from_pretrained(tmp_path / f"{kind}{rank}") for rank in "01")
        assert same_bits(first, second)
        alone = train(x, Config(kind=kind, **settings))
        torch.testing.assert_close(first.weights, alone.weights, atol=1e-3, rtol=0)


def test_data_parallel_without_torchrun_is_refused(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ConfigError, match="torchrun"):
        train(planted()[0], data_parallel=True)
