"""Damage of a known kind, and what the pipeline says of it."""

import copy

import pytest
import torch
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp import InputError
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


@pytest.mark.parametrize("cause", ["competition", "shift", "readout", "drift", "degradation"])
def test_planted_damage_gets_the_loss(cause, tmp_path):
    study = planted.study(planted.damaged(cause), dictionary=planted.QUICK)
    result = cl_interp.run(study, tmp_path)
    (account,) = result.summary["accounts"]
    assert account["lost"] > 0.15
    assert account["causes"][cause] / account["lost"] == pytest.approx(1, abs=0.05)
    assert cause in result.sections[0].finding.lower()
    frozen = {"shift", "readout", "drift"} - {cause, "drift" if cause == "degradation" else ""}
    assert [account["causes"][name] for name in frozen] == [0] * len(frozen)


def test_equal_checkpoints_give_zero_everywhere(tmp_path):
    result = cl_interp.run(
        planted.study(Net(), scenario="task", dictionary=planted.QUICK), tmp_path
    )
    (account,) = result.summary["accounts"]
    assert {account["lost"], account["covered"], *account["causes"].values()} == {0}
    features = result.features
    assert set(features.fate) == {"kept"}
    assert set(features.blame) == set(features.drift_angle) == {0}
    assert result.sections[0].finding.startswith("Checkpoints 0 and 1 are identical")


def test_a_refitted_head_removes_a_bias_but_not_what_more_classes_cost(tmp_path):
    """In the second world the new classes look like the old ones, so no head tells them apart."""
    old, new = planted.tasks()
    drawn = (planted.examples([0, 1], count, seed=count).tensors for count in (2000, 600))
    alike = [TensorDataset(inputs, labels + 2) for inputs, labels in drawn]
    figures = []
    for name, second in {"apart": new, "alike": cl_interp.Task(*alike)}.items():
        study = planted.study(
            planted.damaged("competition"),
            tasks=[old, second],
            check=False,
            dictionary=planted.QUICK,
        )
        (account,) = cl_interp.run(study, tmp_path / name).summary["accounts"]
        figures.append([account["competition_refitted"], account["competition_frozen"]])
    assert figures[0] == pytest.approx([0, 0], abs=0.01) and min(figures[1]) > 0.1


def test_with_too_few_images_the_interval_of_degradation_still_holds_the_truth(tmp_path):
    """A turn of the whole layer degrades nothing, but eight images cannot show how to undo it."""
    after = Net()
    after.embed.weight.data = AXES.roll(7, 1)[:, : planted.FEATURES].clone()
    study = planted.study(after, scenario="task", check=False, tasks=planted.tasks(8, 600))
    result = cl_interp.run(study, tmp_path)
    (account,) = result.summary["accounts"]
    assert account["causes"]["degradation"] > 0.1 and account["intervals"]["degradation"][0] <= 0
    assert "Degradation costs at most" in result.sections[0].finding
    assert result.features.empty and result.latents(0).shape == (600, 0)
    assert "agree on no feature" in result.html()


def test_a_class_that_collapses_while_the_mean_holds_is_in_the_opening(tmp_path):
    before, after = Net(), Net()
    before.head.bias.data[0] += 1.1
    after.head.bias.data[1] += 1.1
    study = planted.study(after, before, scenario="task", dictionary=planted.QUICK)
    old, new = (
        (net(INPUTS)[:, :2].argmax(1) == 0)[LABELS == 0].double().mean() for net in (before, after)
    )
    finding = cl_interp.run(study, tmp_path).sections[0].finding
    assert "no forgetting beyond the noise" in finding and old - new > 0.3
    assert f"class 0 (task 0) fell from {old:.0%} to {new:.0%}" in finding


def test_a_readout_that_does_not_give_the_recorded_logits_stops_the_run(tmp_path):
    class Bypassed(Net):
        def forward(self, x):
            rare = (x[:, -planted.NUISANCE :] > 0).sum(1, keepdim=True) > 5
            return super().forward(x) + 5 * rare * torch.eye(planted.CLASSES)[1]

    with pytest.raises(InputError, match="differ from the recorded ones"):
        tasks = planted.tasks(100, 3000)
        cl_interp.run(planted.study(Bypassed(), tasks=tasks, dictionary=planted.QUICK), tmp_path)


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
    everything = torch.cat([task.train.tensors[0] for task in planted.tasks()])
    strengths = everything[:, OLD].square().mean(0).sqrt() * torch.tensor([0, 0.5, 1, 1, 1, 1])
    assert features.strength.tolist() == pytest.approx(strengths.tolist(), abs=0.03)
    assert features.loc[0, ["drift_angle", "readout_angle", "capacity"]].isna().all()


def test_a_deleted_feature_is_lost_and_a_turned_one_hidden(mixed):
    # Feature 0 would not do: the absence of its class's other features gives it away.
    assert found(mixed, [12, 3, 2]).information.tolist() == ["lost", "hidden", "intact"]


def test_blame_is_the_fall_in_margin_that_each_feature_brings(mixed):
    inputs, labels = planted.tasks()[0].train.tensors
    own = torch.where(labels[:, None] == torch.tensor(OLD) // planted.PER_CLASS, 1, -1)
    centred = inputs[:, OLD] - inputs[:, OLD].mean(0)
    expected = (centred * own).mean(0) * torch.tensor([1, 0.5, 0, 1, 0, 0])
    assert found(mixed).blame.tolist() == pytest.approx(expected.tolist(), abs=0.02)


def test_a_feature_that_a_new_class_takes_over_is_blamed_for_that(tmp_path):
    after = Net()
    after.head.weight.data[2] += 2 * AXES[:, 1]
    features = found(cl_interp.run(planted.study(after), tmp_path))
    assert features.blame.idxmax() == 1 and features.blame_new[1] > 0.2
    assert set(features.blame_old) == {0}


def test_restoring_the_blamed_features_beats_every_control(mixed):
    (account,), table = mixed.summary["accounts"], mixed.tables["restoration"]
    scores = table.query("features == 3").set_index(["edit", "order"]).accuracy
    assert scores["restore", "blame"] - account["accuracy_after"] > 0.8 * account["lost"]
    assert scores["restore", "blame"] > scores["restore"].drop("blame").max()
    assert scores["damage", "blame"] < scores["damage"].drop("blame").min()
    assert account["covered"] == pytest.approx(account["lost"], abs=0.02)


def test_restoring_a_feature_mends_the_images_on_which_it_fires(mixed):
    turned = mixed.tables["specificity"].set_index("feature").loc[found(mixed).feature[3]]
    fires, mean = INPUTS[:, 3] > 0, INPUTS[:, 3].mean()
    expected = float(INPUTS[fires, 3].mean() - mean)
    assert turned.images == pytest.approx(int(fires.sum()), abs=5)
    assert turned.margin_gain_firing == pytest.approx(expected, abs=0.05)
    assert abs(turned.margin_gain_elsewhere) < 0.1


def test_features_can_be_edited_in_a_live_model(mixed):
    features, kept = found(mixed).feature.tolist(), INPUTS[:, 2] > 0

    def logit(**edits):
        return mixed.edited(0, **edits)(INPUTS).detach().cpu()[:, 0]

    plain = logit()
    assert (logit(restore=[features[1]]) - plain - INPUTS[:, 1] / 2).std() < 0.02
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
    assert table.recoverability_shuffled.max() < 0.05
    assert {"lost", "hidden"} <= set(mixed.recovery(0).information)


def test_damage_to_one_block_is_located_there(tmp_path):
    after = copy.deepcopy(before := Net(depth=3))
    after.blocks[1].mlp.weight.data -= 0.95 * AXES[:, OLD] @ AXES[:, OLD].T
    study = planted.study(
        after, before, scenario="task", sites=["depth", "blocks.0.mlp"], dictionary=planted.QUICK
    )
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
    assert account["causes"]["degradation"] > 0.8 * account["lost"] > 0.3
