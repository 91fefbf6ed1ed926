"""Language models: the loss against transformers' own, and planted losses found in nats."""

import copy
import gc
import json
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from typer.testing import CliRunner

import cl_interp
from cl_interp import InputError
from cl_interp.cli import app
from cl_interp.data.text import padded
from cl_interp.features.account import CAUSES, Estimate, Scores, decompose, estimates
from cl_interp.loading.loaded_study import LoadedStudy
from cl_interp.models.language_model import LanguageModel
from cl_interp.models.products import FastProducts
from cl_interp.report.overview import overview
from cl_interp.study import text
from tests.cl_interp import words
from tests.cl_interp.words import documents, fluent, plain_loss, saved, without_years

TRAIN, TEST = documents(150, 2), documents(60, 3) + documents(2, 4, sentences=(14, 15))
QUICK = {"fits": 1, "latents": 24}


def study(before, after, **settings):
    task = cl_interp.text_task(TRAIN, TEST, words.tokenizer())
    settings = {"dictionary": {"method": lambda *_: None}, "analyses": []} | settings
    return cl_interp.Study(
        scenario="domain", tasks=[task] * 2, checkpoints=[before, after], **settings
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    saved(fluent(), folder / "before"), saved(without_years(), folder / "after")
    (folder / "data").mkdir()
    for split, texts in {"train": TRAIN, "test": TEST}.items():
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / "data" / f"{split}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture(scope="module")
def diffed(files):
    before, after, data, out = (str(files / x) for x in ("before", "after", "data", "out"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(text.SAMPLES, "test", (600, 2))  # so that the account is of a sample
        ran = CliRunner().invoke(app, ["diff", before, after, "--data", data, "--out", out])
    assert ran.exit_code == 0, ran.output
    return cl_interp.Result.load(out)


def test_the_loss_is_a_plain_loops_and_the_causes_sum_to_it(diffed):
    before, after = (plain_loss(model, TEST) for model in (fluent(), without_years()))
    (account,), info = diffed.summary["accounts"], diffed.run.tasks[0]
    assert info.test_images < 0.7 * info.test_tokens
    assert [row[0] for row in diffed.summary["loss"]] == pytest.approx([before, after], abs=1e-5)
    assert account["lost"] == pytest.approx(after - before, abs=1e-5) and account["lost"] > 0.1
    assert sum(account["causes"].values()) == pytest.approx(account["lost"])


def test_a_feature_for_the_damaged_tokens_is_most_blamed(diffed):
    blamed = diffed.features.query("checkpoint == after").nlargest(1, "blame").feature.item()
    promoted = diffed.catalogue.support.query(f"feature == {blamed}").head(3)
    assert set(promoted.token.str.strip()) <= set(words.YEARS)
    assert set(diffed.catalogue.lost_tokens.token.head(3).str.strip()) <= set(words.YEARS)
    restored = diffed.tables["restoration"].query("edit == 'restore' and features == 3")
    scores = restored.set_index("order").accuracy
    assert scores["blame"] > scores["shuffled"] + 0.03


def test_a_loss_that_the_mean_hides_is_named(tmp_path):
    biased = [copy.deepcopy(fluent()) for _ in range(2)]
    for model, hurt in zip(biased, (words.TOWNS[:3], ["1901"]), strict=True):
        model.lm_head.bias = nn.Parameter(torch.tensor([-4.0 * (x in hurt) for x in words.WORDS]))
    said = overview(cl_interp.run(study(*biased), tmp_path))
    assert "some things were" in said.verdict and "such as “1901” (" in said.finding


def test_no_logits_are_stored(diffed):
    store = diffed.context
    assert store.shard(store.stored(0, "test", "#logits", 0)[0]).tensors["values"].numel() == 0
    with pytest.raises(InputError, match="not stored"):
        store.logits(0, 0, "test")


def test_the_report_shows_text_as_text(diffed, visit):
    page = visit(file=diffed.folder / "report.html")
    assert "image" not in page.locator("body").inner_text().lower()
    page.locator(".concept a.name").first.click()
    page.get_by_text("Tokens that it promotes").wait_for()
    assert page.locator(".line .earlier span[style]").first.inner_text().strip() == "in"
    page.locator("a.line").first.click()
    assert "change in loss" in page.locator(".passage .next").get_attribute("title")
    for tab in page.locator("header nav a").all():
        tab.click()
        page.wait_for_function("tab => tab.ariaCurrent", arg=tab.element_handle())
        assert "image" not in page.locator("main").inner_text().lower()
    page.get_by_role("link", name="Text", exact=True).click()
    page.locator(".passage", has_text="</script>").first.wait_for()
    assert any(path.name == "tokens.csv" for path in cl_interp.export(diffed.folder))


def damaged(cause):
    model, random = copy.deepcopy(fluent()), torch.Generator().manual_seed(0)
    norm, layer = model.transformer.ln_f, nn.Linear(32, 32)
    ids = padded([words.tokenizer().encode(x) for x in TRAIN]).long()
    with torch.no_grad():
        real = (ids >= 0).roll(-1, 1) & (torch.arange(ids.shape[1]) > 0) & (ids >= 0)
        mean = model.transformer(ids.clamp_min(0)).last_hidden_state[real].mean(0)
    noise = torch.randn(32, 32, generator=random)
    weight = {
        "drift": torch.matrix_exp(0.12 * (noise - noise.T)),
        "degradation": torch.zeros(32, 32),
    }
    layer.weight.data = weight.get(cause, torch.eye(32))
    layer.bias.data = mean - layer.weight.data @ mean + (cause == "shift") * 3 * noise[0]
    model.transformer.ln_f = nn.Sequential(norm, layer)
    model.lm_head.weight.data += (cause == "readout") * 0.2 * noise[: len(words.WORDS)]
    return model


@pytest.mark.parametrize("cause", ["shift", "readout", "drift", "degradation", "nothing"])
def test_the_account_finds_a_planted_cause_in_nats(cause, tmp_path):
    (account,) = cl_interp.run(study(fluent(), damaged(cause)), tmp_path).summary["accounts"]
    assert account["lost"] == pytest.approx(
        plain_loss(damaged(cause), TEST) - plain_loss(fluent(), TEST), abs=1e-5
    )
    assert (account["lost"] > 0.1) == (cause != "nothing")
    wanted = {name: account["lost"] * (name == cause) for name in CAUSES}
    assert account["causes"] == pytest.approx(wanted, abs=0.03 * account["lost"] + 1e-6)


class Sink(nn.Module):
    """Adds a huge activation to the first token, which the next norm all but removes."""

    def __init__(self, inner, unit):
        super().__init__()
        self.inner, self.unit = inner, unit

    def forward(self, h):
        spike = torch.zeros_like(h)
        spike[:, 0, self.unit] = 3000
        return self.inner(h) + spike


def test_depth_finds_the_damaged_block_despite_attention_sinks(tmp_path):
    before, after = copy.deepcopy(fluent()), copy.deepcopy(fluent())
    after.transformer.h[1].mlp.c_proj.weight.data.neg_()
    for model in (before, after):
        model.transformer.h[0].mlp = Sink(model.transformer.h[0].mlp, 0)
    result = cl_interp.run(study(before, after, sites=["depth"], dictionary=QUICK), tmp_path)
    first, second = result.summary["accounts"]
    assert [first["site"], second["site"]] == [f"blocks.{n}.hook_resid_post" for n in (0, 1)]
    assert first["causes"]["readout"] == pytest.approx(first["lost"]) and first["lost"] > 0.02
    assert second["causes"]["readout"] == 0
    assert "enters at blocks.1" in result.html()
    directions = result.directions(0, first["site"])
    assert len(directions) > 5 and directions.norm(dim=2).max() < 30


def test_a_prompt_is_not_scored(tmp_path):
    prompts = documents(len(TEST), 5)
    pairs = [{"q": prompt, "a": text} for prompt, text in zip(prompts, TEST, strict=True)]
    task = cl_interp.text_task(pairs, pairs, words.tokenizer(), text="a", prompt="q")
    one = cl_interp.Study(scenario="domain", tasks=[task], checkpoints=[fluent()])
    result = cl_interp.run(one, tmp_path)
    assert result.summary["loss"] == [
        [pytest.approx(plain_loss(fluent(), TEST, prompts), abs=1e-5)]
    ]
    assert "needs classes" in result.html()


def test_an_adapter_on_a_half_precision_model_and_one_file_of_text(tmp_path):
    base = copy.deepcopy(fluent()).bfloat16()
    base.name_or_path = before = saved(base, tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64, fan_in_fan_out=True
    )
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    (tmp_path / "text.txt").write_text("\r\n".join(TEST) + "\r\n\r\n", "utf-8-sig")
    result = cl_interp.diff(
        before, tmp_path / "lora", tmp_path / "text.txt", tmp_path / "out", dictionary=QUICK
    )
    assert result.summary["loss"][1][0] == pytest.approx(plain_loss(adapted, TEST), abs=2e-3)
    assert result.summary["accounts"][0]["lost"] > 0.02
    assert result.context.network(1).model.lm_head.weight.dtype == torch.bfloat16
    train, test = (set(result.context.rows(0, split).ids.tolist()) for split in ("train", "test"))
    assert not train & test


def test_a_study_file_of_text_tasks_with_a_sae(files, tmp_path):
    from sae_lens import StandardSAE, StandardSAEConfig

    sae = StandardSAE(StandardSAEConfig(d_in=32, d_sae=12))
    sae.cfg.metadata.hook_name = "blocks.1.hook_resid_pre"
    sae.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    sae.save_model(tmp_path / "sae")
    others = documents(40, 6, {"was born in": words.TOWNS})
    (tmp_path / "other.txt").write_text("\n".join(others))
    (tmp_path / "study.toml").write_text(
        f"""checkpoints = ["{files}/before", "{files}/after"]
        sites = "blocks.1.hook_resid_pre"
        dictionary.path = "sae"
        [[corpus]]
        source = "{files}/data"
        [[corpus]]
        source = "other.txt"
        """
    )
    result = cl_interp.run(tmp_path / "study.toml", tmp_path / "out")
    assert result.summary["loss"][1][1] == pytest.approx(
        plain_loss(without_years(), others), abs=1e-5
    )
    ids = torch.tensor([words.tokenizer().encode(TEST[0])])
    h = fluent()(ids, output_hidden_states=True).hidden_states[1][0, 1:-1]
    scale = result.dictionary(0, "blocks.1.hook_resid_pre").scale
    found = result.latents(0, "blocks.1.hook_resid_pre")[: len(h)]
    torch.testing.assert_close(
        found, sae.encode(h - h.mean(1, keepdim=True)) * scale, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("content", "said"), [("text;n\nann;1\n", "commas"), ("", "is empty")])
def test_a_table_that_cannot_be_meant_is_refused(files, tmp_path, content, said):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(InputError, match=said):
        cl_interp.diff(files / "before", files / "after", tmp_path / "rows.csv", tmp_path / "out")


def test_mistakes_are_named(files, tmp_path):
    def refused(match, after=files / "after", **keys):
        with pytest.raises(InputError, match=match):
            cl_interp.diff(files / "before", after, files / "data", tmp_path / "out", **keys)

    refused("different tokenizers", saved(fluent(), tmp_path / "other", words.WORDS[::-1]))
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    base = transformers.AutoModelForCausalLM.from_pretrained(files / "before")
    peft.get_peft_model(base, virtual).save_pretrained(tmp_path / "virtual")
    refused("virtual tokens", tmp_path / "virtual")
    refused("does not exist", tmp_path / "absent")
    refused("no column 'txt'", text="txt")
    refused("at most 32 tokens", window=64)
    refused("Unknown key `label`", label="y")
    refused("no site", sites=["blocks.9.hook_resid_post"])
    with pytest.raises(InputError, match="too little text"):
        cl_interp.text_task(["ann"], ["bob"], words.tokenizer())
    with pytest.raises(InputError, match="from 4 to 32768"):
        cl_interp.text_task(TRAIN, TEST, words.tokenizer(), window=2)
    with pytest.raises(InputError, match="depends on the tokens after it"):
        masked = words.untrained("bert", initializer_range=0.2)
        LanguageModel(masked, padded([[3, 4, 5, 6]]))


def test_checkpoints_that_do_not_fit_are_loaded_singly_and_not_for_each_chunk(
    tmp_path, monkeypatch
):
    alive, loads, load = weakref.WeakSet(), [], LoadedStudy._load

    def counted(self, id, inputs):
        gc.collect()
        loads.append(len(alive))
        predictor = load(self, id, inputs)
        alive.add(predictor)
        return predictor

    monkeypatch.setattr(LoadedStudy, "_load", counted)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0))
    monkeypatch.setattr("cl_interp.recording.shard_writer._CHUNK_ROWS", 128)
    context = cl_interp.record(study(fluent(), without_years()), tmp_path)
    assert len(context.stored(0, "train")) > 12 >= len(loads) and max(loads) == 0


def test_what_is_held_in_memory_does_not_grow_with_the_text():
    small, large = (
        cl_interp.text_task(TRAIN, documents(count, 7), words.tokenizer()).test
        for count in (1200, 12000)
    )
    assert len(large) < 1.01 * len(small)
    sizes = [max(len(chunk.place) for chunk in x.corpus.chunks()) for x in (small, large)]
    assert sizes[1] < 1.01 * sizes[0]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_sites_and_readouts_are_the_models_own(kind):
    more = {"final_logit_softcapping": 0.5, "initializer_range": 0.3} if kind == "gemma2" else {}
    network, ids = words.untrained(kind, **more), torch.tensor([[5, 9, 3, 7, 8]])
    own = network(ids, output_hidden_states=True)
    prefixes = padded([ids[0, :n].tolist() for n in range(1, 6)])
    model = LanguageModel(copy.deepcopy(network), prefixes[1:])
    inner = [] if kind == "gemma2" else ["attn_out", "resid_mid", "mlp_out"]
    sites = [f"blocks.0.hook_{name}" for name in ("resid_pre", *inner, "resid_post")]
    h = [x[:, 0] for x in model.run(prefixes, sites)[1].values()]
    torch.testing.assert_close([h[0], h[-1]], [x[0] for x in own.hidden_states[:2]])
    if inner:
        torch.testing.assert_close([h[0] + h[1], h[2] + h[3]], [h[2], h[4]])
        assert model.readout(sites[1]) is None
    assert (model.head is None) == (kind == "gemma2")
    torch.testing.assert_close(model.readout(sites[-1]).on(prefixes)(h[-1][:, None]), own.logits[0])


@given(st.lists(st.lists(st.integers(3, 4), min_size=1, max_size=4), min_size=1, max_size=8))
def test_prefixes_in_any_order_get_their_own_logits(prefixes):
    model = LanguageModel(copy.deepcopy(fluent()), padded([[3, 4, 5]]))
    model._tokens = 6
    alone = torch.stack([fluent()(torch.tensor([x])).logits[0, -1] for x in prefixes])
    torch.testing.assert_close(model.logits(padded(prefixes)), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("outputs", [600, 5000])
def test_fast_products_are_the_plain_ones(outputs):
    layer, x = nn.Linear(64, outputs), torch.randn(3, 50, 64, requires_grad=True)
    with FastProducts():
        fast = layer(x), torch.addmm(layer.bias, x.flatten(0, 1), layer.weight.T)
    torch.testing.assert_close(fast, (layer(x), layer(x).flatten(0, 1)), atol=1e-5, rtol=1e-5)
    slopes = [torch.autograd.grad(y.square().mean(), x) for y in (fast[0], layer(x))]
    torch.testing.assert_close(*slopes)


def test_intervals_allow_for_windows_and_for_the_known_total():
    random = torch.Generator().manual_seed(0)
    groups, effects = torch.arange(50).repeat_interleave(40), torch.randn(50, generator=random)
    (found,) = estimates({"x": effects[groups]}, groups=groups).values()
    assert found.high - found.low == pytest.approx(3.92 * float(effects.std()) / 50**0.5, rel=0.15)
    lost = torch.rand(2000, generator=random).double()
    both = torch.stack([0 * lost, -lost])
    account = decompose(Scores(both, both, -lost / 4, -lost / 4), total=Estimate(0.8, 0.7, 0.9))
    assert account.degradation == pytest.approx((0.2, 0.175, 0.225))
