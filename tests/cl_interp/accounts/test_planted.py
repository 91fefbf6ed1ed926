"""Damage of a known kind, and what the pipeline says of it."""

import copy

import pandas as pd
import pytest
import torch

import cl_interp
from cl_interp import InputError
from cl_interp.accounts.faces import best_ranking
from cl_interp.features.stability import match
from tests.cl_interp import planted
from tests.cl_interp.planted import AXES, OLD, Net

INPUTS, LABELS = planted.tasks()[0].test.tensors


def found(result, true=OLD):
    """The last checkpoint's row of the feature that follows each true feature of task 0."""
    matches = match(INPUTS[:, true], result.latents(0))
    assert matches.stability.min() > 0.9
    last = result.features.query("checkpoint == after").set_index("feature")
    return last.loc[matches.partner.tolist()].reset_index()


@pytest.mark.parametrize("cause", ["fading", "rotation", "shift", "readout", "competition"])
def test_planted_damage_gets_the_loss(cause, tmp_path):
    result = cl_interp.run(planted.study(planted.damaged(cause)), tmp_path)
    (account,) = result.summary["accounts"]
    assert account["lost"] > 0.15
    assert account["causes"][cause] / account["lost"] == pytest.approx(1, abs=0.05)
    assert sum(account["causes"].values()) == pytest.approx(account["lost"], abs=1e-12)
    assert account["spliced_after"] == pytest.approx(account["accuracy_after"], abs=0.03)
    words = {"rotation": "turning", "competition": "newer classes"}
    assert words.get(cause, cause) in result.sections[0].finding


def test_equal_checkpoints_give_zero_everywhere(tmp_path):
    result = cl_interp.run(planted.study(Net(), scenario="task"), tmp_path)
    (account,) = result.summary["accounts"]
    assert {account["lost"], *account["causes"].values()} == {0}
    features = result.features
    assert set(features.fate) == {"kept"}
    assert set(features.blame) == set(features.drift_angle) == {0}
    assert set(features.hull_ratio.dropna()) == {1}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Features 0 and 12 are deleted, 1 is halved, 3 is turned, and the rest are kept."""
    directions = torch.cat([0 * AXES[:, [0, 12]], AXES[:, [1]] / 2, planted.turned([3], 90.0)], 1)
    after = planted.moved(Net(), [0, 12, 1, 3], directions)
    return cl_interp.run(planted.study(after, scenario="task"), tmp_path_factory.mktemp("mixed"))


def test_fates_and_geometry_are_the_planted_ones(mixed):
    features = found(mixed)
    assert features.fate.tolist() == ["deleted", "faded", "kept", "misaligned", "kept", "kept"]
    assert features.drift_angle[3] == pytest.approx(90, abs=3)
    strengths = INPUTS[:, OLD].square().mean(0).sqrt() * torch.tensor([0, 0.5, 1, 1, 1, 1])
    assert features.strength.tolist() == pytest.approx(strengths.tolist(), abs=0.06)


def test_a_deleted_feature_is_lost_and_a_turned_one_hidden(mixed):
    # Feature 0 would not do: the absence of its class's other features gives it away.
    assert found(mixed, [12, 3, 2]).information.tolist() == ["lost", "hidden", "intact"]


def test_blame_is_the_fall_in_margin_that_each_feature_brings(mixed):
    expected = INPUTS[:, OLD].mean(0) * torch.tensor([1, 0.5, 0, 1, 0, 0])
    assert found(mixed).blame.tolist() == pytest.approx(expected.tolist(), abs=0.04)


def test_a_feature_that_a_new_class_takes_over_has_blame_but_none_of_its_own(mixed, tmp_path):
    after = Net()
    after.head.weight.data[2] += 2 * AXES[:, 1]
    features = found(cl_interp.run(planted.study(after), tmp_path))
    assert features.blame.idxmax() == 1 and features.blame[1] > 0.2
    assert set(features.blame_own) == {0}
    assert found(mixed).blame_own.tolist() == pytest.approx(found(mixed).blame.tolist(), abs=1e-4)


def test_the_report_shows_the_features_whose_own_change_restores_most():
    order = ["blame"] * 2 + ["own"] * 2
    table = pd.DataFrame({"edit": "restore", "order": order, "features": [10, 20] * 2})
    assert best_ranking(table.assign(accuracy=[0.3, 0.9, 0.6, 0.7])) == "blame_own"
    assert best_ranking(table.assign(accuracy=[0.6, 0.7, 0.6, 0.9])) == "blame"
    assert best_ranking(None) == "strength"


def test_restoring_the_blamed_features_beats_both_controls(mixed):
    (account,), table = mixed.summary["accounts"], mixed.tables["restoration"]
    scores = table.query("features == 3").set_index(["edit", "order"]).accuracy
    assert scores["restore", "blame"] - account["accuracy_after"] > 0.9 * account["lost"]
    assert scores["restore", "blame"] > max(
        scores["restore", "variance"], scores["restore", "random"]
    )
    assert scores["damage", "blame"] < min(scores["damage", "variance"], scores["damage", "random"])


def test_features_can_be_edited_in_a_live_model(mixed):
    features, kept = found(mixed).feature.tolist(), INPUTS[:, 2] > 0

    def logit(**edits):
        return mixed.edited(0, **edits)(INPUTS).detach().cpu()[:, 0]

    plain = logit()
    assert (logit(restore=features[:1]) - plain - INPUTS[:, 0]).abs().mean() < 0.02
    assert (logit(remove=[features[2]]) - plain + INPUTS[:, 2])[kept].abs().mean() < 0.15
    assert (logit(scale={features[2]: 2.0}) - plain - INPUTS[:, 2])[kept].abs().mean() < 0.15
    with pytest.raises(InputError, match="no feature 9999"):
        mixed.edited(0, remove=[9999])


def test_an_autoencoder_of_the_old_checkpoint_tells_lost_from_hidden(mixed, tmp_path):
    from sae_lens import StandardSAE, StandardSAEConfig

    sae = StandardSAE(StandardSAEConfig(d_in=planted.WIDTH, d_sae=4))
    sae.W_enc.data, sae.b_enc.data = AXES[:, [12, 1, 2, 3]].contiguous(), torch.full((4,), -0.01)
    sae.save_model(tmp_path)
    table = mixed.recovery(0, sae=str(tmp_path))
    assert table.information.tolist() == ["lost", "hidden", "hidden", "hidden"]
    assert table.recoverability_shuffled.abs().max() < 0.05
    assert {"lost", "hidden"} <= set(mixed.recovery(0).information)


def test_a_turn_of_the_whole_layer_is_called_that(tmp_path):
    after = Net()
    after.embed.weight.data = AXES.roll(7, 1)[:, : planted.FEATURES].clone()
    result = cl_interp.run(planted.study(after, scenario="task", check=False), tmp_path)
    (account,) = result.summary["accounts"]
    assert account["accuracy_aligned"] == pytest.approx(account["accuracy_before"], abs=0.01)
    assert "turned as a whole" in result.sections[0].finding


def test_damage_to_one_block_is_located_there(tmp_path):
    after = copy.deepcopy(before := Net(depth=3))
    after.blocks[1].mlp.weight.data -= 0.95 * AXES[:, OLD] @ AXES[:, OLD].T
    study = planted.study(after, before, scenario="task", sites=["depth", "blocks.0.mlp"])
    result = cl_interp.run(study, tmp_path)
    readout = {a["site"]: a["causes"]["readout"] / a["lost"] for a in result.summary["accounts"]}
    assert readout == {"blocks.0": 1, "blocks.1": 0, "blocks.2": 0}
    assert "enters at blocks.1" in next(s.finding for s in result.sections if s.title == "Depth")
    bypassed = result.features.query("site == 'blocks.0.mlp'")
    assert len(bypassed) and bypassed.blame.isna().all()


def test_a_layer_that_died_is_accounted_for(tmp_path):
    after = Net()
    after.embed.weight.data.zero_()
    (account,) = cl_interp.run(planted.study(after, scenario="task"), tmp_path).summary["accounts"]
    assert account["causes"]["fading"] > 0.8 * account["lost"] > 0.3
