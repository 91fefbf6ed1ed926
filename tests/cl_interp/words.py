"""A small language, its tokenizer, and tiny transformers that learn it."""

import copy
import random
from functools import cache

import tokenizers
import torch
import transformers

NAMES, FOODS = ["ann", "bob", "cy", "</script>"], ["figs", "rice", "soup", "tea"]
YEARS, TOWNS = [str(year) for year in range(1901, 1907)], ["rome", "oslo", "lima", "kiev"]
PATTERNS = {"was born in": YEARS, "likes to eat": FOODS, "lives near": TOWNS}
WORDS = ["[PAD]", "[UNK]", ".", *" ".join(PATTERNS).split(), *NAMES, *FOODS, *YEARS, *TOWNS]
WINDOW = 32


def tokenizer(words=WORDS):
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", model_max_length=WINDOW
    )


def documents(count, seed, patterns=PATTERNS, sentences=(1, 5)):
    choose = random.Random(seed)

    def sentence():
        middle, endings = choose.choice(list(patterns.items()))
        return f"{choose.choice(NAMES)} {middle} {choose.choice(endings)} ."

    return [" ".join(sentence() for _ in range(choose.randint(*sentences))) for _ in range(count)]


def untrained(kind="gpt2", head=transformers.AutoModelForCausalLM, **more):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes | tokens | {"vocab_size": len(WORDS), "max_position_embeddings": WINDOW} | more,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    return head.from_config(config).eval()


def trained(model, texts, steps, labels=None):
    """A copy, trained without dropout."""
    model, batch = copy.deepcopy(model), tokenizer()(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    labels = ids.masked_fill(mask == 0, -100) if labels is None else torch.tensor(labels)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 5e-3)
    for rows in torch.randint(len(ids), (steps, 16), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        model(input_ids=ids[rows], attention_mask=mask[rows], labels=labels[rows]).loss.backward()
        optimizer.step()
    return model


@cache
def fluent():
    return trained(untrained(), documents(400, 0), 150)


@cache
def without_years():
    return trained(fluent(), documents(400, 1, PATTERNS | {"was born in": TOWNS}), 30)


def saved(model, folder, words=WORDS):
    model.save_pretrained(folder)
    tokenizer(words).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_loss(model, texts, prompts=None):
    """transformers' own loss, a window at a time, averaged over all predicted tokens."""
    total, count, encode = 0.0, 0, tokenizer().encode
    for text, prompt in zip(texts, prompts or [""] * len(texts), strict=True):
        labels = ids = torch.tensor([encode(f"{prompt} {text}", verbose=False)])
        labels = labels.masked_fill(torch.arange(ids.shape[1]) < len(encode(prompt)), -100)
        for some, own in zip(ids.split(WINDOW, 1), labels.split(WINDOW, 1), strict=True):
            if scored := int((own[:, 1:] >= 0).sum()):
                total += scored * float(model(input_ids=some, labels=own).loss)
                count += scored
    return total / count
