"""Text classifiers, and `diff` of classifiers, against plain loops."""

import pandas as pd
import pytest
import torch
import transformers
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from PIL import Image as Picture

import cl_interp
from tests.cl_interp import words

QUICK = {"fits": 1, "latents": 12}
KINDS = ["born", "eats", "lives"]


def table(count, seed):
    """A text's class is the kind of its last sentence."""
    rows = []
    for kind, pattern in zip(KINDS, words.PATTERNS.items(), strict=True):
        starts = words.documents(count, seed, sentences=(0, 1))
        ends = words.documents(count, seed + 1, dict([pattern]), (1, 1))
        rows += [(f"{a} {b}".strip(), kind) for a, b in zip(starts, ends, strict=True)]
    return pd.DataFrame(rows, columns=["sentence", "kind"])


TRAIN, TEST = table(60, 0), table(30, 2)


def learned(model, kinds, steps):
    own = TRAIN[TRAIN.kind.isin(kinds)]
    return words.trained(model, own.sentence.tolist(), steps, own.kind.map(KINDS.index).tolist())


@torch.no_grad()
def plain_logits(model, rows):
    encode = words.tokenizer().encode
    return torch.cat([model(torch.tensor([encode(text)])).logits for text in rows.sentence])


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in {"train": TRAIN, "test": TEST}.items():
        rows.to_parquet(tmp_path / "data" / f"{name}.parquet")
    return tmp_path / "data"


@pytest.mark.parametrize(("kind", "site"), [("bert", "depth"), ("gpt2", "features")])
def test_a_sequence_of_text_tasks_with_its_depth(kind, site, data, tmp_path, visit):
    first = words.untrained(kind, transformers.AutoModelForSequenceClassification, num_labels=3)
    first = learned(first, KINDS[:2], 40)
    second = learned(first, KINDS[2:], 10)
    words.saved(first, tmp_path / "task0"), words.saved(second, tmp_path / "task1")
    (tmp_path / "study.toml").write_text(
        f"""scenario = "class"
        tasks = [["born", "eats"], ["lives"]]
        checkpoints = "task*"
        sites = "{site}"
        dictionary.latents = 12
        analyses = ["probes", "ftle"]
        dictionary.fits = 1
        data.source = "data"
        """
    )
    result = cl_interp.run(tmp_path / "study.toml", tmp_path / "out")
    wanted = plain_logits(second, TEST[TEST.kind != "lives"])
    torch.testing.assert_close(result.context.logits(1, 0, "test"), wanted, atol=1e-4, rtol=1e-4)
    assert [x["lost"] > 0.3 for x in result.summary["accounts"]] == [True] * (
        2 if site == "depth" else 1
    )
    page = visit("#/image/0/0", file=result.folder / "report.html")
    assert page.locator(".passage").inner_text() == TEST.sentence[0]
    for tab in page.locator("header nav a").all():
        tab.click()
        page.wait_for_function("tab => tab.ariaCurrent", arg=tab.element_handle())
        assert "image" not in page.locator("main").inner_text().lower()


def test_a_model_with_another_head_is_read_by_the_first_ones(data, tmp_path):
    head = transformers.AutoModelForSequenceClassification
    first = words.untrained("bert", head, id2label=dict(enumerate(KINDS)))
    first = learned(first, KINDS, 40)
    second = words.untrained("bert", head, num_labels=5)
    second.bert = first.bert
    folders = words.saved(first, tmp_path / "a"), words.saved(second, tmp_path / "b")
    result = cl_interp.diff(*folders, data, tmp_path / "out", dictionary=QUICK)
    right = plain_logits(first, TEST).argmax(1).numpy() == TEST.kind.map(KINDS.index)
    assert [row[0] for row in result.summary["accuracy"]] == pytest.approx([right.mean()] * 2)
    probed = cl_interp.diff(*folders[::-1], data, tmp_path / "probed", dictionary=QUICK)
    assert "a probe" in probed.run.manifest.preprocessing
    assert probed.summary["accuracy"][0][0] > 0.6 and probed.summary["accounts"][0]["lost"] == 0


def test_two_image_classifiers_with_their_own_heads(tmp_path):
    random = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (80, 8, 8, 3), generator=random, dtype=torch.uint8)
    columns = {"image": [Picture.fromarray(x.numpy()) for x in pixels], "label": [0, 1] * 40}
    rows = Dataset.from_dict(
        columns, Features(image=Image(), label=ClassLabel(names=["cat", "dog"]))
    )
    DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "data")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        **sizes,
        image_size=8,
        patch_size=4,
        initializer_range=0.5,
        id2label={0: "dog", 1: "eel", 2: "cat"},
    )
    wanted = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = transformers.ViTForImageClassification(config).eval()
        model.save_pretrained(tmp_path / str(seed))
        logits = model(pixels.permute(0, 3, 1, 2) / 255).logits[:, [2, 0]]
        wanted.append((logits.argmax(1) == torch.tensor(columns["label"])).double().mean())
    paths = (tmp_path / name for name in ("0", "1", "data", "out"))
    result = cl_interp.diff(*paths, mean=0, std=1, dictionary=QUICK)
    assert [row[0] for row in result.summary["accuracy"]] == wanted


def test_the_ids_of_text_tasks_count_through_them_so_a_replayed_row_is_one_row(tmp_path):
    def task(label):
        rows = [{"text": x, "label": label} for x in words.documents(5, label, sentences=(1, 1))]
        return cl_interp.text_task(rows, rows, words.tokenizer(), label="label")

    model = words.untrained("bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    study = cl_interp.Study(
        checkpoints=[model] * 3,
        tasks=[task(label) for label in range(3)],
        scenario="class",
        replay=[[], [1], [1, 7]],
        check=False,
    )
    context = cl_interp.record(study, tmp_path)
    assert [context.replayed(2, t).nonzero()[:, 0].tolist() for t in (0, 1)] == [[1], [2]]
    assert context.rows(1, "test").ids.tolist() == [5, 6, 7, 8, 9]
