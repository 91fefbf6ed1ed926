"""One continual run on the digits, and the ways in which frameworks would have saved it."""

import argparse
import shutil
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize

from tests.cl_interp.checkpoints import nets
from tests.cl_interp.data.digits import LABELS, inputs, write_study

TASKS = [[4, 2, 7, 6, 0, 3], [5, 8], [9, 1]]
ORDER = [label for task in TASKS for label in task]
SEEN = list(accumulate(map(len, TASKS)))


@cache
@torch.no_grad()
def run(task):
    """A drifting backbone, and unit rows at the class means that each task found.

    With unit rows and no bias, linear and cosine heads make the same predictions.
    """
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = nets.Backbone().eval()
        backbone.bn1.running_mean.normal_(std=0.1)
        for _ in range(task):
            backbone.embed.weight.add_(0.03 * torch.randn_like(backbone.embed.weight))
    features = backbone(inputs("train"))
    rows = normalize(torch.stack([features[LABELS["train"] == c].mean(0) for c in TASKS[task]]))
    return backbone, torch.cat([run(task - 1)[1], rows]) if task else rows


@torch.no_grad()
def logits(task):
    backbone, rows = run(task)
    return backbone(inputs("test")) @ rows.T


def accuracy():
    matrix = [[None] * 3 for _ in TASKS]
    for i in range(3):
        right = np.array(ORDER)[logits(i).argmax(1)] == LABELS["test"]
        for j in range(i + 1):
            matrix[i][j] = right[np.isin(LABELS["test"], TASKS[j])].mean()
    return matrix


def under(prefix, state):
    return {prefix + name: tensor.clone() for name, tensor in state.items()}


def body(task):
    return run(task)[0].state_dict()


def layer(rows):
    return {"weight": rows, "bias": torch.zeros(len(rows))}


def junk(rows, width=nets.WIDTH):
    return layer(torch.randn(rows, width, generator=torch.Generator().manual_seed(rows)))


def grown(task):
    return layer(run(task)[1])


def whole(task):
    return layer(torch.cat([run(task)[1], junk(10 - SEEN[task])["weight"]]))


def pieces(task):
    return list(enumerate(run(task)[1].split([len(t) for t in TASKS[: task + 1]])))


def plain(task):
    return under("", body(task)) | under("fc.", grown(task))


SIGMA = torch.tensor([3.0])
OPTIMIZER = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}


def mammoth(task, prefix="net.", head="classifier.", teacher=None, cosine=False):
    def net(t):
        if cosine:
            weights = {f"weights.{i}": rows for i, rows in pieces(t)}
            return body(t) | under(head, weights | {"sigma": SIGMA})
        return body(t) | under(head, whole(t))

    state = under(prefix, net(task)) | {"classes_so_far": torch.arange(SEEN[task])}
    if teacher is not None and task >= teacher:
        state = under("old_net.", net(task - teacher)) | state
    return {
        "model": state,
        "optimizer": OPTIMIZER,
        "scheduler": None,
        "args": {"model": "er", "class_order": np.argsort(ORDER).tolist()},
        "results": [[np.float64(0.5)]],
        "buffer": {"examples": torch.zeros(4, 1, 8, 8), "labels": torch.arange(4)},
    }


def two_vits(task):
    frozen = under("net.original_model.", body(0) | under("head.", junk(10)))
    return {"model": frozen | under("net.model.", body(task) | under("head.", whole(task)))}


def pycil(task, head=None, prefix="", **extra):
    state = under("convnet.", body(task) | under("fc.", junk(10)))
    state |= under("fc.", head or grown(task))
    for name, tensors in extra.items():
        state |= under(f"{name}.", tensors)
    return {"tasks": task, "model_state_dict": under(prefix, state)}


def pycil_cosine(task):
    return pycil(task, {"weight": run(task)[1], "sigma": SIGMA})


def pycil_split(task):
    if task == 0:
        return pycil_cosine(task)
    old, new = run(task)[1].split([SEEN[task - 1], len(TASKS[task])])
    return pycil(task, {"fc1.weight": old, "fc2.weight": new, "sigma": SIGMA})


def pycil_pass(task):
    rows = junk(4 * SEEN[task])["weight"]
    rows[::4] = run(task)[1]
    return pycil(task, layer(rows))


def pycil_il2a(task):
    return pycil(task, layer(torch.cat([run(task)[1], junk(3)["weight"]])))


def pycil_bic(task):
    layers = {f"{i}.{name}": torch.ones(1) for i in range(task + 1) for name in ("alpha", "beta")}
    return pycil(task, bias_layers=layers, aux_fc=junk(3))


def facil(task, cosine=False):
    state = under("model.", body(task))
    for i, rows in pieces(task):
        state |= under(f"heads.{i}.", {"weight": rows, "sigma": SIGMA} if cosine else layer(rows))
    return state


def lightning(task):
    state = under("model._orig_mod.", plain(task))
    return {"state_dict": state, "epoch": 3, "optimizer_states": [OPTIMIZER], "hparams": {}}


def timm_script(task):
    arguments = argparse.Namespace(lr=np.float32(0.1), output=Path("out"), order=np.arange(3))
    return {"state_dict": plain(task), "state_dict_ema": plain(0), "args": arguments}


PLAIN = ("Plain", {})
# Each layout: its file's name, its contents, and the classes that must be able to load it.
LAYOUTS = {
    "bare": ("{}.safetensors", plain, [PLAIN]),
    "mammoth": ("er_0_50_20240101-120000_ab12_{}.pt", mammoth, [PLAIN, ("Mammoth", {})]),
    "mammoth dp": ("{}.pt", lambda t: mammoth(t, "net.module."), [("Mammoth", {})]),
    "mammoth vit": ("{}.pt", lambda t: mammoth(t, head="head.heads.0."), [PLAIN]),
    "mammoth icarl": ("{}.pt", lambda t: mammoth(t, teacher=0), [PLAIN, ("Mammoth", {})]),
    "mammoth bic": ("{}.pt", lambda t: mammoth(t, teacher=1), [PLAIN, ("Mammoth", {})]),
    "mammoth lucir": (
        "{}.pt",
        lambda t: mammoth(t, teacher=0, cosine=True),
        [PLAIN, ("Mammoth", {"cosine": True})],
    ),
    "mammoth l2p": ("{}.pt", two_vits, [PLAIN]),
    "pycil": ("icarl_6_2_{}.pkl", pycil, [PLAIN, ("PyCIL", {}), ("PyCIL", {"head": "unset"})]),
    "pycil dp": ("{}.pkl", lambda t: pycil(t, prefix="module."), [("PyCIL", {})]),
    "pycil cosine": ("{}.pkl", pycil_cosine, [PLAIN, ("PyCIL", {"head": "cosine"})]),
    "pycil split": (
        "{}.pkl",
        pycil_split,
        [PLAIN, ("PyCIL", {"head": "cosine"}), ("PyCIL", {"head": "split"})],
    ),
    "pycil pass": ("{}.pkl", pycil_pass, [PLAIN, ("PyCIL", {})]),
    "pycil il2a": ("{}.pkl", pycil_il2a, [("PyCIL", {})]),
    "pycil aux": ("{}.pkl", lambda t: pycil(t, aux_fc=junk(3)), [PLAIN, ("PyCIL", {})]),
    "facil": ("task{}.ckpt", facil, [PLAIN, ("FACIL", {}), ("FACIL", {"heads": 3})]),
    "facil lucir": (
        "task{}.ckpt",
        lambda t: facil(t, cosine=True),
        [PLAIN, ("FACIL", {"heads": 1, "cosine": True})],
    ),
    "lightning": ("epoch=3-task={}.ckpt", lightning, [PLAIN]),
    "timm": ("checkpoint-{}.pth.tar", timm_script, [PLAIN]),
}


def save_run(folder, digits, contents=plain, name="{}.pt", factory="Plain", top=(), **model):
    """The run's checkpoints and a study file. `contents` gives what each task's file holds."""
    shutil.copy(nets.__file__, folder)
    for task in range(3):
        save = save_file if name.endswith("safetensors") else torch.save
        save(contents(task), folder / name.format(task))
    return write_study(
        folder,
        digits,
        data={"mean": 0.3, "std": 0.4},
        model={"factory": f"nets.py:{factory}"} | model,
        **{"tasks": TASKS, "checkpoints": name.format("*")} | dict(top),
    )
