"""Two things share a key only if a result could not tell them apart."""

import os
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cl_interp.keys import code_key, key_of, settings_key

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
)


@given(VALUES, VALUES)
def test_plain_values_share_a_key_if_they_are_equal(first, second):
    assert (key_of(first) == key_of(second)) == (first == second)


def defined(source):
    exec(source, names := {"__name__": "notebook"})
    return names["it"]


def scaled_by(factor):
    return lambda x: factor * x


def network(activation, frozen=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2).requires_grad_(not frozen), activation)


def table(middle):
    return pd.DataFrame({"x": [0] * 500 + [middle] + [0] * 500, "name": "a"})


class Settings:
    def __init__(self, size):
        self.size, self.me = size, self


HELPED = "def helper(x): return x + {}\ndef it(x): return helper(x)"
METHOD = "class it:\n    def loss(self, x): return x * {}"
DIFFERENT = {
    "lambdas": lambda n: [lambda x: x + 1, lambda x: x - 1][n],
    "closures": scaled_by,
    "closures over lists": lambda n: scaled_by([n]),
    "defaults": lambda n: lambda x, shift=n: x + shift,
    "partials": lambda n: partial(torch.roll, shifts=n),
    "compiled functions": lambda n: [torch.sin, torch.cos][n],
    "globals": lambda n: defined(f"NOISE = {n}\ndef it(x): return x + NOISE"),
    "helpers": lambda n: defined(HELPED.format(n)),
    "methods": lambda n: defined(METHOD.format(n))(),
    "layers": lambda n: network([nn.ReLU, nn.Tanh][n]()),
    "layers' settings": lambda n: network(nn.Dropout(n / 2)),
    "frozen weights": lambda n: network(nn.ReLU(), frozen=n),
    "the middle of a long table": table,
    "objects": Settings,
}


@pytest.mark.parametrize("make", DIFFERENT.values(), ids=DIFFERENT)
def test_what_differs_in_content_differs_in_key_and_a_twin_does_not(make):
    assert key_of(make(0)) == key_of(make(0)) != key_of(make(1))


def test_names_comments_docstrings_and_logs_do_not_count():
    plain = defined("log = []\ndef it(x):\n    log.append(x)\n    return x + 1")
    before, _ = key_of(plain), plain(3)
    reworded = defined(
        'log = []\n\n\ndef add(x):\n    "One more."\n    log.append(x)\n    # Why.\n'
        "    return x + 1\nit = add"
    )
    assert before == key_of(plain) == key_of(reworded)
    assert settings_key([1, plain]) == settings_key([1, scaled_by]) != settings_key([2, plain])


def test_a_modules_key_follows_the_code_that_it_imports_and_no_comment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_stage.py").write_text("def run():\n    from my_parts import rate\n")
    (tmp_path / "my_parts").mkdir()
    (tmp_path / "my_parts/__init__.py").write_text("from .constants import rate")

    def key(**files):
        for name, text in files.items():
            (tmp_path / f"my_parts/{name}.py").write_text(text)
        return code_key("my_stage")

    first = key(constants="rate = 1", unused="x = 1")
    assert key(constants='"""Rates."""\n\nrate = 1  # tuned\n"""Per step."""', unused="") == first
    assert key(constants="rate = 2") != first


def test_a_key_is_the_same_in_another_process():
    code = (
        "import torch; from cl_interp.keys import key_of\n"
        "print(key_of({'a', 'b', 'c'}, lambda x: x in {'p', 'q', 'r'}, torch.nn.Dropout()))"
    )

    def key(seed):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", code], env=env)

    assert key("1") == key("2")
