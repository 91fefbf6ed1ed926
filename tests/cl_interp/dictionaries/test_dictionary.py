"""`[dictionary]`: the settings of our own, and one that the user brings."""

import pytest
import torch

import cl_interp
import crosscoders
from cl_interp import InputError
from cl_interp.dictionaries import batches
from tests.cl_interp import planted
from tests.cl_interp.planted import AXES, FEATURES, WIDTH

TASKS = planted.tasks(400, 200)
INPUTS = TASKS[0].test.tensors[0]


def run(folder, **settings):
    study = planted.study(planted.damaged("drift"), scenario="task", tasks=TASKS, **settings)
    return cl_interp.run(study, folder)


def true_features(checkpoints=1):
    """Reads the true features off the first of its checkpoints, and has one dead latent."""
    encoder = torch.zeros(FEATURES + 1, checkpoints, WIDTH)
    encoder[:FEATURES, 0] = AXES[:, :FEATURES].T
    bias = torch.full((FEATURES + 1,), -0.01)
    return crosscoders.Crosscoder(encoder, bias, encoder, torch.zeros(checkpoints, WIDTH))


@pytest.mark.parametrize("kind", ["autoencoder", "crosscoder", "sae-lens"])
def test_a_brought_dictionary_keeps_its_numbers_and_gets_their_fates(kind, tmp_path):
    coder = true_features(2 if kind == "crosscoder" else 1)
    if kind == "sae-lens":
        crosscoders.to_sae_lens(coder).save_model(tmp_path / "mine")
    else:
        coder.save_pretrained(tmp_path / "mine")
    result = run(tmp_path / "out", dictionary={"path": tmp_path / "mine"})
    assert torch.equal(result.latents(0)[:, :FEATURES] > 0, INPUTS > 0)
    last = result.features.query("checkpoint == 1")
    assert last.feature.tolist() == list(range(FEATURES)) and last.stability.isna().all()
    assert last.fate.tolist() == ["misaligned"] * 6 + ["kept"] * (FEATURES - 6)
    assert last.drift_angle[:6].tolist() == pytest.approx([85] * 6, abs=1)
    assert "stability is not measured" in result.html()


def test_a_changed_file_is_noticed(tmp_path):
    settings = {"path": tmp_path / "mine"}
    true_features(2).save_pretrained(settings["path"])
    assert run(tmp_path / "out", dictionary=settings).features.feature.nunique() == FEATURES
    few = {name: x if name == "offset" else x[:3] for name, x in true_features().weights.items()}
    crosscoders.Crosscoder(**few).save_pretrained(settings["path"])
    assert run(tmp_path / "out", dictionary=settings).features.feature.nunique() == 3


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dictionary": {"latent": 8}}, "Did you mean 'latents'"),
        ({"dictionary": {"kind": "sparse"}}, '"topk", "batchtopk", "relu"'),
        ({"dictionary": {"latents": 4, "k": 5}}, "at most `latents`"),
        ({"dictionary": {"latents": 10**6}}, "from 1 to 16384"),
        ({"dictionary": {"fits": 0}}, "from 1 to 64"),
        ({"dictionary": {"latents": 4}, "latents": 8}, "given twice"),
        ({"dictionary": {"path": "three", "k": 2}}, "not both"),
        ({"dictionary": {"checkpoints": [0]}}, "needs `path`"),
        ({"dictionary": {"path": "absent"}}, "holds no dictionary"),
        ({"dictionary": {"path": "three"}}, "reads 3 checkpoints"),
        ({"dictionary": {"path": "narrow"}}, "reads 7 values"),
        ({"dictionary": {"path": "damaged"}}, "cannot be loaded"),
        ({"dictionary": {"path": "three"}, "sites": ["embed", "features"]}, "of one site"),
    ],
)
def test_a_mistake_is_named(settings, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    true_features(3).save_pretrained("three")
    crosscoders.train(torch.randn(50, 1, 7), crosscoders.Config(steps=1)).save_pretrained("narrow")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/crosscoder.safetensors").write_text("cut short")
    with pytest.raises(InputError, match=said):
        run("out", **settings)


@pytest.mark.parametrize("kind", ["topk", "batchtopk", "relu"])
def test_the_settings_reach_each_fit(kind, tmp_path, monkeypatch):
    seen, train_many = [], crosscoders.pooling.train_many

    def spy(samples, configs):
        seen.append(configs)
        return train_many(samples, configs)

    monkeypatch.setattr(crosscoders.pooling, "train_many", spy)
    result = run(tmp_path, dictionary={"kind": kind, "k": 3, "fits": 3}, latents=30)
    configs = [config for group in seen for config in group]
    assert {(x.kind, x.k, x.latents) for x in configs} == {(kind, 3, 30)}
    assert [len(group) for group in seen[1::2]] == [3, 3, 3]
    assert len({x.seed for x in configs}) == len(configs)
    assert result.tables["dictionaries"].stable.item() >= 15


def test_rows_that_do_not_fit_in_memory_give_the_same_dictionary(tmp_path, monkeypatch):
    kept = run(tmp_path / "kept", dictionary=planted.QUICK).directions(0)
    monkeypatch.setattr(batches, "KEPT_VALUES", 0)
    assert torch.equal(run(tmp_path / "read", dictionary=planted.QUICK).directions(0), kept)


def test_a_study_file_names_a_dictionary_beside_it(demo):
    stream = cl_interp.Stream(cl_interp.Context.open(demo), checkpoints=[4, 0])
    config = crosscoders.Config(latents=16, k=2, steps=50)
    (coder := crosscoders.train(stream, config)).save_pretrained(demo / "mine")
    file = demo / "study.toml"
    file.write_text(file.read_text() + '[dictionary]\npath = "mine"\ncheckpoints = [4, 0]\n')
    result = cl_interp.run(file, demo)
    read = torch.stack([result.context.activations(s, 2, "test") for s in (4, 0)], 1)
    live = result.features.feature.unique()
    assert torch.equal(result.latents(2)[:, live] > 0, coder.encode(read)[:, live] > 0)
