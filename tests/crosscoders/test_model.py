import json
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from crosscoders import ConfigError, Crosscoder, DataError, FormatError
from crosscoders.config import KINDS
from tests.crosscoders.planted import noise, random_coder, same_bits

FILE = "crosscoder.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_encode_and_decode_follow_the_formula(kind):
    coder, x = random_coder(kind), noise(50, 2, 5, seed=1)
    pre = torch.einsum("lcw,ncw->nl", coder.encoder, x) + coder.bias
    cuts = {"relu": 0, "topk": pre.sort().values[:, -4:-3].relu(), "jumprelu": coder.threshold}
    cut = cuts.get(kind, 0.7)
    z = pre * (pre > cut)
    torch.testing.assert_close(coder.encode(x), z)
    assert coder.encode(x[:0]).shape == (0, 12)
    expected = torch.einsum("nl,lcw->ncw", z, coder.directions) + coder.offset
    torch.testing.assert_close(coder.decode(z), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_encodes_the_same_alone_and_in_a_batch(kind):
    coder, x = random_coder(kind), noise(20, 2, 5, seed=1)
    alone = torch.cat([coder.encode(row[None]) for row in x])
    torch.testing.assert_close(alone, coder.encode(x))


def test_misshapen_input_is_refused():
    coder = random_coder()
    with pytest.raises(DataError, match=r"\(2, 5\), but got \(5, 2\)"):
        coder.encode(torch.zeros(3, 5, 2))
    with pytest.raises(DataError, match="NaN or infinity"):
        coder.encode(torch.full((3, 2, 5), torch.inf))
    with pytest.raises(DataError, match="samples, 12"):
        coder.decode(torch.zeros(3, 11))
    with pytest.raises(DataError, match="must have shape"):
        Crosscoder.from_tensors(**coder.weights | {"bias": torch.zeros(3)})
    with pytest.raises(DataError, match="`offset` holds NaN"):
        Crosscoder.from_tensors(**coder.weights | {"offset": coder.offset * torch.nan})
    with pytest.raises(ConfigError, match="`k` must be"):
        Crosscoder.from_tensors(**coder.weights, kind="topk")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_round_trips(kind, tmp_path):
    random_coder(seed=5).save_pretrained(tmp_path)
    random_coder(kind).save_pretrained(tmp_path)
    assert same_bits(Crosscoder.from_pretrained(str(tmp_path)), random_coder(kind))
    assert [path.name for path in tmp_path.iterdir()] == [FILE]


@pytest.mark.parametrize(
    "change, message", [({"kind": "gated"}, "Unknown kind 'gated'"), ({"format": 2}, "format 2")]
)
def test_an_unknown_kind_or_format_is_refused(change, message, tmp_path):
    header = {"format": 1, "kind": "topk", "k": 3, "threshold": 0} | change
    save_file(random_coder().weights, tmp_path / FILE, {"crosscoders": json.dumps(header)})
    with pytest.raises(FormatError, match=message):
        Crosscoder.from_pretrained(tmp_path)


def test_a_foreign_file_is_neither_read_nor_overwritten(tmp_path):
    with pytest.raises(FormatError, match="There is no"):
        Crosscoder.from_pretrained(tmp_path)
    (tmp_path / FILE).write_text("mine")
    for action in (Crosscoder.from_pretrained, random_coder().save_pretrained):
        with pytest.raises(FormatError, match="not written by"):
            action(tmp_path)
    assert (tmp_path / FILE).read_text() == "mine"


def test_what_is_pushed_to_the_hub_loads_from_it(tmp_path):
    def upload(*, repo_id, folder_path):
        assert repo_id == "me/coder"
        Crosscoder.from_pretrained(folder_path).save_pretrained(tmp_path)
        return api.return_value.upload_folder.return_value

    with patch("huggingface_hub.HfApi", autospec=True) as api:
        api.return_value.create_repo.return_value.repo_id = "me/coder"
        api.return_value.upload_folder.return_value.commit_url = "url"
        api.return_value.upload_folder.side_effect = upload
        assert random_coder().push_to_hub("coder") == "url"
    api.return_value.create_repo.assert_called_once_with("coder", private=True, exist_ok=True)
    with patch("huggingface_hub.hf_hub_download", return_value=tmp_path / FILE) as download:
        assert same_bits(Crosscoder.from_pretrained("me/coder", revision="v1"), random_coder())
    download.assert_called_once_with("me/coder", FILE, revision="v1")
