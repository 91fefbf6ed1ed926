import copy
import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import cl_interp
from cl_interp.errors import InputError
from cl_interp.study.file import read_study
from tests.cl_interp.data.digits import LABELS, PIXELS, write_study

IMAGES = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=8,
        patch_size=4,
        num_labels=7,
        initializer_range=0.3,
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor(size=8).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def tuned(base, classes):
    model = transformers.AutoModelForImageClassification.from_pretrained(
        base, num_labels=classes, ignore_mismatched_sizes=True
    )
    return model.eval()


def lora(base, classes, head=("classifier",)):
    model = tuned(base, classes)
    first = next(n for n, _ in model.named_modules() if n.endswith(("query", "q_proj")))
    config = peft.LoraConfig(
        r=2,
        lora_alpha=6,
        target_modules=[first.rpartition(".")[2]],
        modules_to_save=list(head),
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config).eval()


def assert_loads(folder, digits, models, model=None, data=()):
    study = read_study(write_study(folder, digits, data, model, checkpoints="task*"))
    for task, expected in enumerate(models):
        loaded = study.checkpoint(task).load(lambda _: 0.0).model.eval()
        torch.testing.assert_close(loaded(IMAGES).logits, expected(IMAGES).logits)
    return study


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
def test_folders_need_no_model_table(tmp_path, digits, base, shard):
    models = [tuned(base, 2), tuned(base, 4)]
    for task, model in enumerate(models):
        model.save_pretrained(tmp_path / f"task{task}", max_shard_size=shard)
    assert_loads(tmp_path, digits, models, data={"mean": 0.5, "std": 0.5})


def test_a_folder_that_lacks_a_tensor_is_refused(tmp_path, digits, base):
    for task in range(2):
        tuned(base, 4).save_pretrained(folder := tmp_path / f"task{task}")
        weights = load_file(folder / "model.safetensors")
        kept = {name: x.clone() for name, x in weights.items() if name != "vit.layernorm.bias"}
        save_file(kept, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"task0.*missing.*vit\.layernorm\.bias"):
        assert_loads(tmp_path, digits, [None], {"hf": "base"})


def test_state_dicts_load_under_the_names_of_memory_and_of_disk(tmp_path, digits, base):
    models = [tuned(base, 2), tuned(base, 4)]
    torch.save({"model": models[0].state_dict()}, tmp_path / "task0.pt")
    models[1].save_pretrained(tmp_path / "saved")
    torch.save({"model": load_file(tmp_path / "saved/model.safetensors")}, tmp_path / "task1.pt")
    study = assert_loads(tmp_path, digits, models, {"hf": "base"})
    assert "resized (size 8×8, bilinear)" in study.preprocessing


def test_lora_folders_with_growing_heads(tmp_path, digits, base):
    models = [lora(base, 2), lora(base, 4)]
    for task, model in enumerate(models):
        model.save_pretrained(tmp_path / f"task{task}")
    study = assert_loads(tmp_path, digits, models)
    recipe = study.checkpoint(0).recipe()
    weights = load_file(base / "model.safetensors")
    save_file({name: x + 1 for name, x in weights.items()}, base / "model.safetensors")
    assert study.checkpoint(0).recipe() != recipe


def test_an_adapter_from_an_older_transformers(tmp_path, digits, base):
    models = [lora(base, 2), lora(base, 4)]
    for task, model in enumerate(models):
        model.save_pretrained(folder := tmp_path / f"task{task}")
        weights = load_file(folder / "adapter_model.safetensors")
        new, old = "layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query"
        renamed = {name.replace(new, old): x.clone() for name, x in weights.items()}
        save_file(renamed, folder / "adapter_model.safetensors")
        config = json.loads((folder / "adapter_config.json").read_text())
        config["target_modules"] = ["query"]
        (folder / "adapter_config.json").write_text(json.dumps(config))
    assert_loads(tmp_path, digits, models)


@pytest.mark.parametrize("lost", ["lora_B", "classifier.bias"])
def test_an_incomplete_adapter_is_refused(tmp_path, digits, base, lost):
    for task in range(2):
        lora(base, 4).save_pretrained(folder := tmp_path / f"task{task}")
        weights = load_file(folder / "adapter_model.safetensors")
        kept = {name: x.clone() for name, x in weights.items() if lost not in name}
        save_file(kept, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=f"task0.*lacks.*{lost}"):
        assert_loads(tmp_path, digits, [None])


def test_an_adapter_saved_without_its_new_head_is_refused(tmp_path, digits, base):
    for task in range(2):
        lora(base, 4, head=()).save_pretrained(tmp_path / f"task{task}")
    with pytest.raises(InputError, match=r"classifier\.weight.*modules_to_save"):
        assert_loads(tmp_path, digits, [None], {"args": {"num_labels": 4}})


def test_a_named_adapter_with_biases_and_an_older_pattern_of_ranks(tmp_path, digits, base):
    models = []
    for task in range(2):
        config = peft.LoraConfig(
            r=2,
            target_modules=["q_proj", "v_proj"],
            rank_pattern={"q_proj": 3},
            alpha_pattern={"q_proj": 20},
            bias="all",
            modules_to_save=["classifier"],
            init_lora_weights=False,
        )
        models.append(peft.get_peft_model(tuned(base, 4), config, adapter_name="mine").eval())
        models[-1].save_pretrained(tmp_path / f"task{task}")
        folder = tmp_path / f"task{task}/mine"
        weights, text = (
            load_file(folder / "adapter_model.safetensors"),
            folder / "adapter_config.json",
        )
        new, old = "layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query"
        renamed = {name.replace(new, old): x.clone() for name, x in weights.items()}
        save_file(renamed, folder / "adapter_model.safetensors")
        text.write_text(text.read_text().replace("q_proj", "query"))
    assert_loads(tmp_path, digits, models)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (["classifier"], "running statistics"),
        (["normalization"], "holds no head"),
        (["classifier", "normalization"], None),
    ],
)
def test_an_adapter_must_hold_what_training_moved(saved, said, tmp_path, digits):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=4)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "base")
    for task in range(2):
        settings = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=saved)
        model = peft.get_peft_model(tuned(tmp_path / "base", 4), settings)
        model.save_pretrained(tmp_path / f"task{task}")
    file = write_study(tmp_path, digits, {"mean": 0, "std": 1}, None, checkpoints="task*")
    doubts = read_study(file).checkpoint(0).load(lambda _: 0.0).doubts
    assert [said in doubt for doubt in doubts] == ([True] if said else [])
    if said:
        with pytest.raises(InputError, match=said):
            cl_interp.record(file, tmp_path / "out")


def test_an_adapter_is_merged_into_the_revision_that_it_names(tmp_path, digits, base, monkeypatch):
    """The hub's cache holds two commits of the base model, and nothing is fetched."""
    repository, models = tmp_path / "hub/models--someone--base", []
    (repository / "refs").mkdir(parents=True)
    for revision, commit in {"main": "a" * 40, "early": "b" * 40}.items():
        shutil.copytree(base, folder := repository / "snapshots" / commit)
        weights = load_file(base / "model.safetensors")
        save_file(
            {name: x + len(revision) / 50 for name, x in weights.items()},
            folder / "model.safetensors",
        )
        (repository / "refs" / revision).write_text(commit)
    for task in range(2):
        models.append(lora(folder, 4))
        settings = models[-1].peft_config["default"]
        settings.base_model_name_or_path, settings.revision = "someone/base", "early"
        models[-1].save_pretrained(tmp_path / f"task{task}", save_embedding_layers=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads(tmp_path, digits, models)


def test_outputs_that_the_model_names_are_matched_by_name(tmp_path, digits, base):
    for task in range(2):
        model = tuned(base, 4)
        model.config.id2label = dict(enumerate(["Three", "Zero", "Two", "One"]))
        model.save_pretrained(tmp_path / f"task{task}")
    file = write_study(tmp_path, digits, {"mean": 0, "std": 1}, None, checkpoints="task*")
    assert [read_study(file).layout.columns(task).tolist() for task in range(2)] == [[1, 3], [2, 0]]


@pytest.mark.hub
def test_a_study_of_a_fine_tuned_resnet18(tmp_path, digits):
    torch.manual_seed(0)
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=4).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32), "crop_pct": 1}
    prepare = timm.data.create_transform(**config)

    def task_data(split, task):
        rows = np.flatnonzero(LABELS[split] // 2 == task)
        x = torch.stack([prepare(Image.fromarray(PIXELS[split][r]).convert("RGB")) for r in rows])
        return x, torch.tensor(LABELS[split][rows]) % 2

    trained = [*model.layer4[1].bn2.parameters(), *model.fc.parameters()]
    optimiser, snapshots = torch.optim.Adam(trained, 0.01), []
    for task in range(2):
        x, y = task_data("train", task)
        for _ in range(6):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x)[:, 2 * task : 2 * task + 2], y)
            loss.backward(inputs=trained)
            optimiser.step()
        torch.save(model.state_dict(), tmp_path / f"task{task}.pth")
        snapshots.append(copy.deepcopy(model))
    table = {"timm": "timm/resnet18.a1_in1k"}
    study = write_study(tmp_path, digits, {"size": 32}, table, scenario="task", checkpoints="*.pth")
    found = cl_interp.record(study, out=tmp_path / "out").accuracy()
    for i, j in [(0, 0), (1, 0), (1, 1)]:
        x, y = task_data("test", j)
        right = snapshots[i](x)[:, 2 * j : 2 * j + 2].argmax(1) == y
        assert found[i][j] == pytest.approx(float(right.float().mean()))
