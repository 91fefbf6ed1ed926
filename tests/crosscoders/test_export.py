import pytest
import torch

from crosscoders import ConfigError, from_sae_lens, to_sae_lens
from crosscoders.config import KINDS
from tests.crosscoders.planted import noise, random_coder

sae_lens = pytest.importorskip("sae_lens")


@pytest.mark.parametrize("kind", KINDS)
def test_sae_lens_loads_the_export_and_gives_the_same_latents(kind, tmp_path):
    coder, x = random_coder(kind), noise(50, 2, 5, seed=1)
    to_sae_lens(coder).save_model(tmp_path)
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    torch.testing.assert_close(sae.encode(x.flatten(1)), coder.encode(x))
    torch.testing.assert_close(sae(x.flatten(1)), coder.decode(coder.encode(x)).flatten(1))
    back = from_sae_lens(sae, checkpoints=2)
    torch.testing.assert_close(back.encode(x), coder.encode(x))
    assert (back.kind, back.prefixes) == (coder.kind, coder.prefixes)


def test_a_matryoshka_that_sae_lens_trains_is_imported_with_its_prefixes():
    config = sae_lens.MatryoshkaBatchTopKTrainingSAEConfig(
        d_in=6, d_sae=20, k=4, matryoshka_widths=[5, 20]
    )
    sae, x = sae_lens.MatryoshkaBatchTopKTrainingSAE(config), noise(30, 6)
    latents = sae.encode(x)
    sae.topk_threshold.fill_(0.999 * latents[latents > 0].min().item())
    coder = from_sae_lens(sae)
    assert (coder.kind, coder.prefixes) == ("matryoshka", (5,))
    torch.testing.assert_close(coder.decode(coder.encode(x[:, None]))[:, 0], sae(x))


def test_an_sae_that_centres_its_input_is_imported():
    sae, x = sae_lens.TopKSAE(sae_lens.TopKSAEConfig(d_in=6, d_sae=20, k=4)), noise(30, 6)
    sae.b_dec.data = noise(6, seed=1)
    coder = from_sae_lens(sae)
    torch.testing.assert_close(coder.decode(coder.encode(x[:, None]))[:, 0], sae(x))


def test_an_sae_that_we_cannot_equal_is_refused():
    with pytest.raises(ConfigError, match="Only standard"):
        from_sae_lens(sae_lens.GatedSAE(sae_lens.GatedSAEConfig(d_in=6, d_sae=20)))
    with pytest.raises(ConfigError, match="3 checkpoints"):
        from_sae_lens(to_sae_lens(random_coder()), checkpoints=3)
