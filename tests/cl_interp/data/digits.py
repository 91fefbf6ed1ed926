"""scikit-learn's digits as files, and study files about them."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
import torch
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_digits = load_digits()
PIXELS = {"train": (_digits.images[:400] * 15).astype(np.uint8)}
PIXELS["test"] = (_digits.images[400:700] * 15).astype(np.uint8)
LABELS = {"train": _digits.target[:400], "test": _digits.target[400:700]}


def encode(image, format="png", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, format, **options)
    return {"bytes": file.getvalue(), "path": None}


def write_parquet(path, features=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, schema=features and features.arrow_schema), path)


def write_digits(folder):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    for split, pixels in PIXELS.items():
        images = [encode(image) for image in pixels]
        write_parquet(folder / f"{split}.parquet", features, img=images, label=LABELS[split])
    return folder


def inputs(split):
    """As a study with mean 0.3 and std 0.4 must prepare them."""
    return (torch.tensor(PIXELS[split])[:, None] / 255 - 0.3) / 0.4


def write_study(folder, source, data=(), model=(), **top):
    """A study file. Unless told otherwise, it names empty checkpoints and an empty factory."""
    table = {"scenario": "class", "tasks": [[0, 1], [2, 3]]} | top
    if "checkpoints" not in table:
        tasks = table["tasks"] or dict(data)["domains"]
        for task in range(tasks if isinstance(tasks, int) else len(tasks)):
            (folder / f"task{task}.pt").touch()
        table["checkpoints"] = "task*.pt"
    if model == ():
        (folder / "empty.py").touch()
        model = {"factory": "empty.py:build"}
    table |= {"model": model, "data": {"source": str(source)} | dict(data)}
    path = folder / "study.toml"
    path.write_text(tomli_w.dumps({k: v for k, v in table.items() if v is not None}), "utf-8")
    return path
