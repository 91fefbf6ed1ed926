import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import linear, normalize

from cl_interp import InputError
from cl_interp.models.depth import depth_sites
from cl_interp.models.model import Model
from tests.cl_interp import pictures

IMAGES = pictures.images([0, 1], 3, seed=0).tensors[0]


class Cosine(nn.Linear):
    def forward(self, h):
        return 16 * linear(normalize(h), normalize(self.weight))


class Headed(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.body, self.dead, self.read = nn.Linear(192, 6), nn.Linear(6, 10), read
        self.heads = nn.ModuleList([nn.Linear(6, 3), nn.Linear(6, 4)])
        self.cosine = Cosine(6, 5)

    def forward(self, x):
        h = self.body(x.flatten(1)).tanh()
        logits = self.read(self, h)
        self.dead(2 * h)
        return logits


@pytest.mark.parametrize(
    ("read", "paths", "cosine"),
    [
        (lambda m, h: m.heads[1](h), ["heads.1"], False),
        (lambda m, h: [head(h) for head in m.heads], ["heads.0", "heads.1"], False),
        (lambda m, h: {"features": h, "logits": m.cosine(h)}, ["cosine"], True),
        (lambda m, h: (0.5 * m.heads[0](h) + 1, h), ["heads.0"], False),
    ],
)
def test_the_head_is_found_by_running_and_reproduces_the_logits(read, paths, cosine):
    network = Model(Headed(read), IMAGES)
    assert (network.head_paths, network.head.cosine) == (paths, cosine)
    logits, cache = network.run(IMAGES * 3, ["features"])
    torch.testing.assert_close(network.head(cache["features"]), logits, atol=1e-4, rtol=1e-4)


def test_a_linear_head_is_read_off_exactly():
    model = pictures.convnet()
    head = Model(model, IMAGES).head
    torch.testing.assert_close(head.weight, model[-1].weight, atol=1e-7, rtol=1e-6)
    assert torch.equal(head.bias, model[-1].bias)


def test_another_kind_of_head_has_a_readout_but_no_weights():
    network = Model(Headed(lambda m, h: m.heads[0](h).log_softmax(1)), IMAGES)
    logits, cache = network.run(IMAGES, ["features"])
    assert network.head is None
    torch.testing.assert_close(network.readout("features")(cache["features"]), logits)


def test_a_dead_layer_named_as_the_head_is_refused():
    with pytest.raises(InputError, match="`head` is 'dead'"):
        Model(Headed(lambda m, h: m.heads[0](h)), IMAGES, head="dead")


def test_only_a_site_that_cuts_the_network_has_a_readout():
    network = Model(pictures.vit(), IMAGES)
    logits, cache = network.run(IMAGES.flip(3), ["blocks.0", "blocks.0.hook_resid_mid"])
    for site, activations in cache.items():
        torch.testing.assert_close(network.readout(site)(activations), logits)
    assert network.readout("blocks.0.mlp") is None


@pytest.mark.parametrize(
    ("name", "sites"),
    [
        ("test_vit", [f"blocks.{i}" for i in range(6)]),
        ("resnet10t", [f"layer{i}" for i in (1, 2, 3, 4)]),
        ("test_convnext", [f"stages.{i}" for i in range(4)]),
    ],
)
def test_depth_stands_for_the_blocks_or_stages(name, sites):
    model = timm.create_model(name, **({"img_size": 32} if "vit" in name else {}))
    assert depth_sites(Model(model, torch.randn(3, 3, 32, 32))) == sites


def test_a_model_that_cannot_run_says_why():
    with pytest.raises(InputError, match=r"fails on inputs of shape \(6, 1, 8, 8\)"):
        Model(pictures.convnet(), IMAGES[:, :1])


def test_a_model_that_is_random_in_evaluation_is_refused_as_that():
    with pytest.raises(InputError, match="other logits each time"):
        Model(Headed(lambda m, h: m.heads[0](nn.functional.dropout(h))), IMAGES)


def test_a_site_with_an_axis_of_heads_is_not_recorded():
    with pytest.raises(InputError, match="axis of heads"):
        Model(pictures.vit(), IMAGES).run(IMAGES, ["blocks.0.attn.hook_z"])
