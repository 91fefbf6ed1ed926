import copy

import pytest
import timm
import torch
from torch import nn

from cl_interp import HookedModel, InputError
from tests.cl_interp import pictures

IMAGES = pictures.images([0, 1], 2, seed=0).tensors[0]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(3, 3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(x))))


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@pytest.mark.parametrize(
    "build", [pictures.vit, pictures.convnet, lambda: timm.create_model("resnet10t")]
)
def test_caching_every_site_leaves_the_logits_and_the_model_alone(build):
    model = build().eval()
    state = copy.deepcopy(model.state_dict())
    logits, cache = HookedModel(model).run_with_cache(IMAGES)
    assert torch.equal(logits, model(IMAGES))
    assert cache["features"].ndim == 2
    assert all(torch.equal(x, model.state_dict()[name]) for name, x in state.items())
    assert hook_count(model) == 0


def test_a_model_in_training_takes_just_one_batchnorm_step():
    model, plain = pictures.convnet(), pictures.convnet()
    HookedModel(model).run_with_cache(IMAGES)
    plain(IMAGES)
    assert model.training
    assert torch.equal(model[0][1].running_mean, plain[0][1].running_mean)


def test_transformer_lens_names_obey_the_transformer_equations():
    model = pictures.vit().eval()
    _, cache = HookedModel(model).run_with_cache(IMAGES)
    at = {name.removeprefix("blocks.0."): x for name, x in cache.items()}
    close = torch.testing.assert_close
    close(at["hook_resid_mid"], at["hook_resid_pre"] + at["hook_attn_out"])
    close(at["hook_resid_post"], at["hook_resid_mid"] + at["hook_mlp_out"])
    close(at["hook_resid_post"], cache["blocks.1.hook_resid_pre"])
    close(at["mlp.hook_post"], nn.functional.gelu(at["mlp.hook_pre"]))
    scores = torch.einsum("bqhd,bkhd->bhqk", at["attn.hook_q"], at["attn.hook_k"]) / 2
    close(at["attn.hook_pattern"], scores.softmax(-1))
    close(at["attn.hook_z"], torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), at["attn.hook_v"]))
    close(cache["features"], model.forward_head(model.forward_features(IMAGES), pre_logits=True))


@pytest.mark.parametrize("site", ["hook_resid_pre", "hook_resid_mid", "hook_resid_post"])
def test_patching_the_residual_stream_gives_the_other_images_logits(site):
    hooked, site = HookedModel(pictures.vit().eval()), f"blocks.1.{site}"
    logits, cache = hooked.run_with_cache(IMAGES.flip(0), names_filter=site)
    patched = hooked.run_with_hooks(IMAGES, fwd_hooks=[(site, lambda x, hook: cache[site])])
    torch.testing.assert_close(patched, logits)


def test_a_zero_pattern_acts_like_zero_values():
    hooked = HookedModel(pictures.vit().eval())
    pattern, values = (
        hooked.run_with_hooks(
            IMAGES, fwd_hooks=[(f"blocks.0.attn.{site}", lambda x, hook: x.zero_())]
        )
        for site in ("hook_pattern", "hook_v")
    )
    torch.testing.assert_close(pattern, values)
    assert not torch.allclose(values, hooked(IMAGES))


def test_backward_hooks_see_the_gradient():
    model, seen = pictures.vit().eval(), []
    with HookedModel(model).hooks(
        bwd_hooks=[("features", lambda g, hook: seen.append(g))]
    ) as hooked:
        hooked(IMAGES)[:, 3].sum().backward()
    torch.testing.assert_close(seen[0][0], model.head.weight[3])


def test_a_convolution_before_an_in_place_relu_keeps_its_negative_values():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True))
    _, cache = HookedModel(model).run_with_cache(IMAGES)
    assert torch.equal(cache["0"], model[0](IMAGES))


def test_a_module_that_runs_twice_is_named_and_its_calls_can_be_chosen():
    model, x = Twice(), torch.randn(5, 3)
    hooked = HookedModel(model)
    with pytest.raises(InputError, match=r"'relu' runs more than once.*relu#1"):
        hooked.run_with_cache(x, names_filter="relu")
    _, cache = hooked.run_with_cache(x)
    assert torch.equal(cache["relu#0"], model.first(x).relu())
    assert torch.equal(cache["relu#1"], model(x))


@pytest.mark.parametrize(
    ("site", "said"), [("secnod", "no site.*'second'"), ("unused", "never runs.*Did you")]
)
def test_a_site_that_cannot_fire_is_an_error(site, said):
    with pytest.raises(InputError, match=said):
        HookedModel(Twice()).run_with_cache(torch.randn(5, 3), names_filter=[site])


def test_hooks_fire_after_deepcopy_and_on_the_copy_alone():
    hooked = HookedModel(pictures.vit().eval())
    twin = copy.deepcopy(hooked)
    twin.model.norm.bias.data += 1
    ours, theirs = (
        m.run_with_cache(IMAGES[:1], names_filter="features")[1] for m in (hooked, twin)
    )
    torch.testing.assert_close(theirs["features"], ours["features"] + 1)


def test_the_users_hooks_survive_an_exception_and_ours_do_not():
    model = pictures.vit()
    model.norm.register_forward_hook(lambda *_: None)
    hooked = HookedModel(model)
    with pytest.raises(ZeroDivisionError), hooked.hooks([("norm", lambda x, hook: 1 / 0)]):
        hooked(IMAGES)
    assert hook_count(model) == 1
    assert torch.equal(hooked(IMAGES), model(IMAGES))


def test_z_is_made_from_the_edited_pattern():
    hooked = HookedModel(pictures.vit().eval())
    with hooked.hooks([("blocks.0.attn.hook_pattern", lambda x, hook: 0 * x)]):
        _, cache = hooked.run_with_cache(IMAGES, names_filter="blocks.0.attn.hook_z")
    assert cache["blocks.0.attn.hook_z"].abs().max() < 1e-6


def test_pos_slice_cuts_tokens_and_never_the_batch():
    hooked, names = HookedModel(pictures.vit().eval()), ["blocks.0", "patch_embed.proj", "features"]
    whole, cut = (
        hooked.run_with_cache(IMAGES, names_filter=names, pos_slice=x)[1] for x in (None, 2)
    )
    assert torch.equal(cut["blocks.0"][:, 0], whole["blocks.0"][:, 2])
    assert all(torch.equal(cut[name], whole[name]) for name in names[1:])


def test_gradients_are_cached_given_a_loss():
    hooked = HookedModel(model := pictures.vit().eval())
    options = {"names_filter": "features", "incl_bwd": True}
    _, cache = hooked.run_with_cache(IMAGES, loss=lambda logits: logits[:, 3].sum(), **options)
    torch.testing.assert_close(cache["features_grad"][0], model.head.weight[3])
    with pytest.raises(InputError, match="`loss=`"):
        hooked.run_with_cache(IMAGES, **options)


def test_stop_at_layer_gives_the_residual_stream_and_runs_no_further():
    hooked = HookedModel(pictures.vit().eval())
    _, whole = hooked.run_with_cache(IMAGES)
    for layer, site in [(1, "blocks.0"), (-1, "blocks.0"), (2, "blocks.1")]:
        stream, cache = hooked.run_with_cache(IMAGES, stop_at_layer=layer)
        assert torch.equal(stream, whole[site]) and site in cache and "features" not in cache


def test_a_compiled_model_that_has_run_and_lasting_caches():
    model = Twice()
    model.compile(backend="eager")
    model(x := torch.randn(5, 3))
    cache = (hooked := HookedModel(model)).add_caching_hooks("second.hook_in")
    hooked(x)
    assert torch.equal(cache["second.hook_in"], model.first(x).relu())
