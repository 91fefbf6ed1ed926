import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import cl_interp
from cl_interp import InputError
from tests.cl_interp import planted
from tests.cl_interp.methods.runs import TASKS, matrix, run

NETS = [planted.Net(), planted.damaged("drift")]


@torch.no_grad()
def arrays(net, head=None, rows=None):
    found = {}
    for split in ("train", "test"):
        x, y = (torch.cat([getattr(t, split).tensors[n][:rows] for t in TASKS]) for n in range(2))
        h = net.embed(x)
        found |= {f"{split}_features": h, f"{split}_logits": (head or net.head)(h)}
        found[f"{split}_labels"] = y
    return found


def study(folder, files, **settings):
    paths = [folder / f"task{task}.pt" for task in range(2)]
    for path, content in zip(paths, files, strict=True):
        torch.save(content, path)
    settings = {"scenario": "class", "analyses": [], "dictionary": planted.QUICK} | settings
    return cl_interp.array_study(paths, [[0, 1], [2, 3]], **settings)


def test_arrays_give_the_account_that_the_models_give(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(400, 5, 6, 3), dtype=np.uint8)
    for task, net in enumerate(NETS):
        saved = arrays(net) | {"weight": net.head.weight.data, "test_images": pictures}
        np.savez(tmp_path / f"task{task}.npz", **saved)
    (tmp_path / "study.toml").write_text(
        'scenario = "class"\ntasks = [["a", "B"], [2, 3]]\narrays = "task*.npz"\nanalyses = []\n'
        'class_names = ["a", "b", "c", "d"]\n[dictionary]\nfits = 1\nlatents = 24'
    )
    ours, live = cl_interp.run(tmp_path / "study.toml", tmp_path / "a"), run(tmp_path / "b", NETS)
    assert ours.summary["accuracy"] == live.summary["accuracy"]
    causes = [x.summary["accounts"][0]["causes"] for x in (ours, live)]
    assert causes[0] == pytest.approx(causes[1]) and causes[0]["drift"] > 0.2
    assert ours.context.thumbnails(1).equal(torch.tensor(pictures[200:]).movedim(3, 1))


@pytest.mark.parametrize("kind", ["affine", "cosine", "masked", "half"])
def test_the_head_is_read_off_the_logits(tmp_path, kind):
    def head(h):
        logits = NETS[0].head(normalize(h) if kind == "cosine" else h)
        return (
            torch.cat([logits, torch.full_like(logits, -torch.inf)], 1)
            if kind == "masked"
            else logits
        )

    files = [arrays(net, head) for net in NETS]
    if kind == "half":
        files = [{name: x.half() for name, x in content.items()} for content in files]
    context = cl_interp.record(study(tmp_path, files), tmp_path / "out")
    wanted = matrix(lambda i, x: head(NETS[i].embed(x)))
    assert context.accuracy()[1] == pytest.approx(wanted[1], abs=0.006 if kind == "half" else 0)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: x | {"test_labels": x["test_labels"].flip(0)}, "same order"),
        (lambda x: x | {"test_logits": x["test_logits"][1:]}, "'test_logits' has shape"),
        (lambda x: {k.replace("logits", "logit"): v for k, v in x.items()}, "Did you mean"),
        (lambda x: x | {"train_features": x["train_features"] / 0}, "NaN or infinite"),
        (lambda x: arrays(NETS[1], lambda h: NETS[1].head(h.abs())), "no linear or cosine"),
    ],
)
def test_a_mistake_in_the_arrays_is_named(tmp_path, change, said):
    with pytest.raises(InputError, match=said):
        cl_interp.record(
            study(tmp_path, [arrays(NETS[0]), change(arrays(NETS[1]))]), tmp_path / "o"
        )


def test_too_few_images_to_settle_the_head_need_its_weight(tmp_path):
    files = [arrays(net, rows=4) for net in NETS]
    with pytest.raises(InputError, match="`weight`"):
        cl_interp.record(study(tmp_path, files), tmp_path / "out")
    files = [x | {"weight": NETS[0].head.weight.data} for x in files]
    head = cl_interp.record(study(tmp_path, files, check=False), tmp_path / "out").head(0)
    torch.testing.assert_close(head.weight, NETS[0].head.weight.data)
