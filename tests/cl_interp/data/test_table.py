import os
import shutil

import datasets
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from cl_interp.data.examples import TorchExamples
from cl_interp.errors import InputError
from cl_interp.study.file import read_study
from tests.cl_interp.data.digits import LABELS, PIXELS, encode, inputs, write_parquet, write_study

RGB = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)
GREY = RGB[..., 0].copy()


def examples(folder, source, split="test", model=(), tasks=((0, 1),), **data):
    study = write_study(folder, source, data, model, tasks=[list(task) for task in tasks])
    return read_study(study).examples(0, split)


def read_all(found):
    return found.read(range(len(found)))


def of_cells(folder, cells, **options):
    for split in ("train", "test"):
        write_parquet(folder / f"data/{split}.parquet", x=cells, y=[0] * len(cells))
    return examples(folder, "data", tasks=[[0]], **options)


def as_tensor(pixels):
    return torch.tensor(np.atleast_3d(pixels).copy()).permute(2, 0, 1) / 255


def test_examples_are_the_sources_rows_in_order(tmp_path, digits):
    found = examples(tmp_path, digits, tasks=[[7, 2]], mean=0.3, std=0.4)
    rows = np.flatnonzero(np.isin(LABELS["test"], [2, 7]))
    assert found.ids.tolist() == rows.tolist()
    batch = found.read([5, 0, 5])
    assert torch.equal(batch.inputs, inputs("test")[rows[[5, 0, 5]]])
    assert batch.labels.tolist() == LABELS["test"][rows[[5, 0, 5]]].tolist()
    pixels = as_tensor(PIXELS["test"][rows[5]])
    torch.testing.assert_close(found.colours(batch.inputs)[0], pixels)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(np.rot90(RGB).copy(), exif=exif)


PALETTE = Image.fromarray(RGB).quantize(16)
KINDS = {
    "grey": (encode(GREY), GREY),
    "16-bit": (encode(GREY.astype(np.uint16) * 257), GREY),
    "float": (encode(GREY.astype(np.float32) / 255, "tiff"), GREY),
    "1-bit": (encode(GREY > 99), 255 * (GREY > 99)),
    "grey with alpha": (encode(np.dstack([GREY, GREY // 2])), GREY),
    "rgba": (encode(np.dstack([RGB, GREY])), RGB),
    "palette": (encode(PALETTE), np.reshape(PALETTE.getpalette(), (-1, 3))[np.array(PALETTE)]),
    "exif": (turned(), RGB),
}


def test_every_kind_of_image_in_one_batch(tmp_path):
    batch = read_all(of_cells(tmp_path, [cell for cell, _ in KINDS.values()]))
    for found, (kind, (_, pixels)) in zip(batch.inputs, KINDS.items(), strict=True):
        torch.testing.assert_close(found, as_tensor(pixels).expand(3, -1, -1), msg=kind)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("orientation", [None, 6])
def test_jpegs_decode_as_in_datasets(tmp_path, mode, orientation):
    exif = Image.Exif()
    exif.update({0x0112: orientation} if orientation else {})
    options = {"exif": exif} if orientation else {}
    cell = encode(Image.fromarray(RGB).convert(mode), "jpeg", **options)
    expected = datasets.Image().decode_example(cell).convert("RGB")
    assert torch.equal(
        read_all(of_cells(tmp_path, [cell], channels=3)).inputs[0], as_tensor(expected)
    )


@pytest.mark.parametrize(
    ("image", "options", "channels"),
    [
        (GREY, {}, 1),
        (GREY, {"mean": [0.1, 0.2, 0.3], "std": 1}, 3),
        (GREY, {"model": {"timm": "resnet18"}, "mean": [0.1], "std": [1]}, 3),
        (RGB, {"mean": 0.5, "std": 0.5}, 3),
        (RGB, {"model": {"timm": "resnet18", "args": {"in_chans": 1}}}, 1),
        (RGB, {"channels": 1}, 1),
    ],
)
def test_channels_follow_the_model_then_the_mean_then_the_data(tmp_path, image, options, channels):
    assert read_all(of_cells(tmp_path, [encode(image)], **options)).inputs.shape[1] == channels


IMAGES = [Image.fromarray(x) for x in (RGB, RGB.transpose(1, 0, 2), RGB[:20, :21])]
NORMALISE = [transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.2] * 3)]


@pytest.mark.parametrize(
    ("data", "steps"),
    [
        ({"size": [9, 12]}, [transforms.Resize((9, 12))]),
        ({"size": 9, "resize": 14}, [transforms.Resize(14), transforms.CenterCrop(9)]),
        ({"size": 9, "mean": [102, 127.5, 153], "std": 51}, [transforms.Resize((9, 9))]),
    ],
)
def test_mixed_sizes_are_resized_as_by_torchvision(tmp_path, data, steps):
    data = {"mean": [0.4, 0.5, 0.6], "std": 0.2} | data
    expected = torch.stack([transforms.Compose(steps + NORMALISE)(image) for image in IMAGES])
    found = read_all(of_cells(tmp_path, list(map(encode, IMAGES)), **data))
    torch.testing.assert_close(found.inputs, expected)


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "vit_tiny_patch16_224", "convnext_base.fb_in22k_ft_in1k_384"]
)
def test_timms_preprocessing_is_the_default(tmp_path, name):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    expected = torch.stack(list(map(timm.data.create_transform(**config), IMAGES)))
    found = of_cells(tmp_path, list(map(encode, IMAGES)), model={"timm": name})
    torch.testing.assert_close(read_all(found).inputs, expected)


def test_a_timm_model_of_its_own_size_is_not_cropped(tmp_path):
    model = {"timm": "vit_tiny_patch16_224", "args": {"img_size": 32}}
    found = read_all(of_cells(tmp_path, [encode(RGB[:32, :32])], model=model))
    torch.testing.assert_close(found.inputs[0], as_tensor(RGB[:32, :32]) * 2 - 1)


@pytest.mark.parametrize(
    "kind",
    [
        "ViT",
        "ConvNext",
        "Bit",
        "DeiT",
        "MobileViT",
        "EfficientNet",
        "Levit",
        "PoolFormer",
        "Perceiver",
    ],
)
def test_the_hubs_preprocessing_is_the_default(tmp_path, kind):
    processor = getattr(transformers, f"{kind}ImageProcessor")()
    processor.size = (
        processor.size if kind != "ConvNext" else type(processor.size)(shortest_edge=224)
    )
    processor.save_pretrained(tmp_path / "base")
    transformers.ViTConfig().save_pretrained(tmp_path / "base")
    found = read_all(of_cells(tmp_path, list(map(encode, IMAGES)), model={"hf": "base"}))
    expected = processor(IMAGES, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(found.inputs, expected)


def test_a_size_or_a_transform_goes_with_the_rest_of_the_processor(tmp_path):
    """MobileViT's turns RGB into BGR."""
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path / "base")
    transformers.ViTConfig().save_pretrained(tmp_path / "base")
    (tmp_path / "dim.py").write_text("def dim(image): return image / 2")
    data = {"model": {"hf": "base"}, "size": [37, 50], "transform": "dim.py:dim"}
    found = read_all(of_cells(tmp_path, [encode(RGB)], **data))
    torch.testing.assert_close(found.inputs[0], as_tensor(RGB).flip(0) / 2)


def test_a_timm_model_saved_by_transformers_and_an_overlay_get_timms_transform(tmp_path):
    config = timm.get_pretrained_cfg("resnet18").to_dict()
    transformers.TimmWrapperConfig(architecture="resnet18", pretrained_cfg=config).save_pretrained(
        tmp_path / "base"
    )
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "base")(IMAGES)
    found = read_all(of_cells(tmp_path, list(map(encode, IMAGES)), model={"hf": "base"}))
    torch.testing.assert_close(found.inputs, theirs["pixel_values"])
    overlay = {"pretrained_cfg_overlay": {"mean": [0.1] * 3, "std": [1.0] * 3}}
    black = of_cells(tmp_path, [encode(0 * RGB)], model={"timm": "resnet18", "args": overlay})
    assert read_all(black).inputs.unique().tolist() == pytest.approx([-0.1])


def test_vectors(tmp_path):
    found = of_cells(tmp_path, [[1.0, 20.0], [3.0, 40.0]], mean=[2, 30], std=[1, 10])
    assert read_all(found).inputs.tolist() == [[-1, -1], [1, 1]]
    assert found.key([0]) != found.key([1])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([encode(RGB), encode(RGB[:5])], "Set `size`"),
        ([encode(RGB), {"bytes": b"text", "path": "b.png"}], r"Row 1 of the 'test'.*b\.png"),
        ([encode(RGB), {"bytes": encode(RGB, "jpeg")["bytes"][:900], "path": None}], "Row 1"),
        ([encode(RGB), None], "Row 1"),
        ([[1.0], [1.0, 2.0]], "one length"),
        ([encode(GREY.astype(np.float32), "tiff")], "between 0 and 1"),
        ([encode(GREY.astype(np.int32), "tiff")], "32-bit"),
    ],
)
def test_unreadable_rows_are_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        read_all(of_cells(tmp_path, cells))


def test_a_key_follows_content_and_preprocessing_even_if_times_are_kept(tmp_path):
    def key(pixels, **data):
        for split in ("train", "test"):
            file = tmp_path / f"data/{split}.parquet"
            write_parquet(file, x=[encode(GREY), encode(pixels)], y=[0, 1])
            os.utime(file, (1e9, 1e9))
        return examples(tmp_path, "data", **data).key([0, 1])

    keys = [key(GREY), key(255 - GREY), key(GREY, size=8), key(GREY, mean=0.5, std=1)]
    assert len(set(keys)) == 4
    assert key(GREY) == keys[0]


def write_folders(root, *places):
    for number, place in enumerate(places):
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB[number : number + 4, :4]).save(root / place, "png")


def test_image_folders_are_numbered_as_by_torchvision_and_never_stale(tmp_path):
    root = tmp_path / "é [1]"
    files = ["train/b.png", "train/a.JPG", "train-set/x/c.png", "cat/10.png", "cat/9.png"]
    write_folders(root, *(f"{split}/{file}" for split in ("train", "val") for file in files))
    (root / "val/cat/._9.png").write_text("left by macOS")
    keys = []
    for change in (
        lambda: None,
        lambda: write_folders(root, "val/cat/9.png"),
        lambda: write_folders(root, "val/cat/new.png"),
        lambda: (root / "val/cat/new.png").rename(root / "val/train/0.png"),
    ):
        change()
        found = examples(tmp_path, root, tasks=[["Train", "cat", "train-set"]])
        theirs = ImageFolder(
            root / "val", transforms.ToTensor(), is_valid_file=lambda f: "._" not in f
        )
        batch = read_all(found)
        assert torch.equal(batch.inputs, torch.stack([x for x, _ in theirs]))
        assert batch.labels.tolist() == theirs.targets
        keys.append(found.key(range(len(found))))
    assert len(set(keys)) == 4


@pytest.mark.parametrize("layout", ["{split}/{domain}/{name}", "{domain}/{split}/{name}"])
def test_folders_of_domains(tmp_path, layout):
    places = [
        layout.format(split=split, domain=domain, name=name) + "/0.png"
        for split in ("test", "train")
        for domain in ("art", "photo")
        for name in ("cat", "dog")
    ]
    write_folders(tmp_path / "data", *places)
    data = {"domains": ["photo", "art"]}
    study = read_study(write_study(tmp_path, "data", data, scenario="domain", tasks=None))
    batch = read_all(study.examples(0, "test"))
    assert batch.labels.tolist() == [0, 1]
    assert torch.equal(batch.inputs[0], as_tensor(RGB[2:6, :4]))


def test_stray_folders_and_gifs_move_no_label_and_no_row_and_are_counted(tmp_path):
    files = ["__background__/0.png", "a/0.png", "b/0.png"]
    write_folders(tmp_path / "data", *(f"{split}/{x}" for split in ("train", "val") for x in files))
    write_folders(tmp_path / "data", "val/_images/0.png", "train/a/00.gif", "train/cover.png")
    theirs = ImageFolder(tmp_path / "data/train")
    study = read_study(write_study(tmp_path, "data", tasks=[["a", "b"]]))
    assert study.layout.classes == ((theirs.class_to_idx["a"], theirs.class_to_idx["b"]),)
    assert study.examples(0, "train").ids.tolist() == [1, 2, 3] and theirs.targets == [0, 1, 2]
    assert "1 row(s) of the 'train' split have no label" in study.preprocessing
    (tmp_path / "data/train/a/loop").symlink_to("..")
    with pytest.raises(InputError, match="links to a folder that holds it"):
        read_study(tmp_path / "study.toml")


@pytest.mark.parametrize("tasks", [[[0, 1], [2, 3]], 2])
def test_a_number_that_is_also_another_classs_name_is_refused(tmp_path, tasks):
    write_folders(
        tmp_path / "data", *(f"{s}/{n}/0.png" for s in ("train", "test") for n in range(12))
    )
    with pytest.raises(InputError, match="Give the names, in quotes"):
        read_study(write_study(tmp_path, "data", tasks=tasks))
    assert read_all(examples(tmp_path, "data", tasks=[["2"], ["3"]])).labels.tolist() == [4]


def test_each_splits_own_names_decide_its_labels(tmp_path):
    def split(names):
        features = datasets.Features(
            x=datasets.List(datasets.Value("float32")), label=datasets.ClassLabel(names=names)
        )
        rows = {"x": [[float(name == "white")] for name in names], "label": [0, 1]}
        return datasets.Dataset.from_dict(rows, features)

    splits = {"test": split(["white", "black"]), "train": split(["black", "white"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "data")
    batch = read_all(examples(tmp_path, "data", tasks=[["white"]]))
    assert (batch.inputs.tolist(), batch.labels.tolist()) == ([[1.0]], [1])


def test_a_stray_space_is_no_new_class_and_another_case_is_asked_about(tmp_path):
    def labels(*typed):
        for split in ("train", "test"):
            write_parquet(tmp_path / f"data/{split}.parquet", x=[[0.0]] * 3, y=list(typed))
        return read_all(examples(tmp_path, "data", tasks=[["cat", "dog"]])).labels.tolist()

    assert labels("cat", " cat ", "dog") == labels("cat", "cat", "dog") == [0, 0, 1]
    with pytest.raises(InputError, match=r"names \['Cat', 'cat'\]"):
        labels("cat", "Cat", "dog")


def test_zipped_images_a_table_with_semicolons_and_exif_left_alone(tmp_path):
    write_folders(tmp_path / "loose", "cat/0.png", "dog/0.png")
    for split in ("train", "test"):
        shutil.make_archive(tmp_path / "zipped" / split, "zip", tmp_path / "loose")
    with pytest.raises(InputError, match="Unpack"):
        examples(tmp_path, "zipped")
    inside = [f"zip://{name}/0.png::{tmp_path}/zipped/test.zip" for name in ("cat", "dog")]
    rows = datasets.Dataset.from_dict({"image": inside, "label": [0, 1]})
    for split in ("train", "test"):
        rows.cast_column("image", datasets.Image()).to_parquet(tmp_path / f"hub/{split}.parquet")
    assert torch.equal(read_all(examples(tmp_path, "hub")).inputs[1], as_tensor(RGB[1:5, :4]))
    (tmp_path / "loose/metadata.csv").write_text("file_name;label\ncat/0.png;a\n")
    with pytest.raises(InputError, match=r"metadata\.csv has the columns.*commas"):
        examples(tmp_path, "loose")
    assert read_all(of_cells(tmp_path, [turned()], exif=False)).inputs.shape[2:] == (50, 37)


def test_domains_that_nothing_tells_apart_are_refused(tmp_path, digits):
    with pytest.raises(InputError, match="would get the same rows"):
        read_study(write_study(tmp_path, digits, scenario="domain", tasks=2))


def test_a_rows_named_fields_are_read_by_name():
    def read(row):
        return TorchExamples([row], torch.arange(1)).read([0])

    x = torch.ones(3)
    for row in ({"id": 7, "label": 2, "image": x}, {"kind": 2, "sensor": x}):
        assert (read(row).inputs.tolist(), read(row).labels.tolist()) == ([[1, 1, 1]], [2])
    with pytest.raises(InputError, match="fields"):
        read({"id": 7, "kind": 2, "sensor": x})


def test_other_local_sources(tmp_path, digits):
    expected = read_all(examples(tmp_path, digits, "train")).inputs
    datasets.load_dataset(str(digits)).save_to_disk(tmp_path / "saved")
    assert torch.equal(read_all(examples(tmp_path, "saved", "train")).inputs, expected)
    single = [examples(tmp_path, digits / "train.parquet", split) for split in ("train", "test")]
    assert sum(map(len, single)) == len(expected)
    write_folders(tmp_path / "listed", "train/a.png", "train/b.png", "test/a.png", "test/b.png")
    for split in ("train", "test"):
        (tmp_path / f"listed/{split}/metadata.csv").write_text("file_name,pet\na.png,z\nb.png,y\n")
    batch = read_all(examples(tmp_path, "listed", "train"))
    assert batch.labels.tolist() == [1, 0]
    assert torch.equal(batch.inputs[1], as_tensor(RGB[1:5, :4]))


def test_a_hub_name_goes_to_datasets_with_its_configuration(tmp_path, digits, monkeypatch):
    hub = {("someone/digits", "small"): datasets.load_dataset(str(digits))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    found = examples(tmp_path, "someone/digits", config="small")
    assert len(found) == (LABELS["test"] < 2).sum()
    with pytest.raises(InputError, match=r"'digitz' is no folder here.*hub name"):
        examples(tmp_path, "digitz")
