"""The streams, the methods that are tried on them, and the controls."""

from dataclasses import replace
from functools import partial

from case_studies.claims import CONTROL
from case_studies.data import DIGITS, Data
from case_studies.networks import convnet, mlp
from case_studies.plasticity.controls import OtherClassMixup, Pairs, stretched
from case_studies.plasticity.stream import LongStream
from case_studies.sweep import Experiment
from cl_interp.training import (
    L2,
    ContinualBackprop,
    FTLEPenalty,
    GMixup,
    L2Init,
    Method,
    Mixup,
    Schedule,
)

METHODS = {
    "FTLE penalty": FTLEPenalty(),
    "L2": L2(),
    "L2 to initial": L2Init(),
    "continual backprop": ContinualBackprop(),
    "mixup": Mixup(),
    "G-Mixup": GMixup(),
    "mixup, same class": Mixup(same_class=True),
    "G-Mixup, same class": GMixup(same_class=True),
}
MIXINGS = {
    "plain": Method(),
    "same class": Mixup(same_class=True),
    "other class": OtherClassMixup(),
}
TOYS = ("narrow ReLU", "narrow tanh", "wide ReLU", "wide tanh")
TREATED = ("narrow ReLU", "wide tanh", "images")
"""The streams on which the methods are compared."""


def experiments(scale: str) -> list[Experiment]:
    """Each stream with plain training and with fresh networks, and some with the methods."""
    schedule = Schedule(epochs=25, batch_size=64, weight_decay=0.0, criterion="squared")
    data, network = Data("uoft-cs/cifar100", 200, size=16), partial(mlp, width=64, depth=3)
    tasks, epochs, wide, deep = (100, 150, 60), 10, 300, 20
    if scale == "smoke":
        data, schedule = Data(DIGITS, 30, 20, size=8, channels=1), replace(schedule, epochs=2)
        tasks, epochs, wide, deep = (3, 3, 3), 2, 32, 6
    if scale == "paper":
        data, network = Data("zh-plus/tiny-imagenet"), partial(convnet)
        tasks, epochs, schedule = (1000, 5000, 1000), 50, replace(schedule, epochs=100)

    def toy(name: str, width: int, rate: float, depth: int = 4) -> LongStream:
        built = partial(mlp, width=width, depth=depth, activation=name.split()[1].lower())
        paced = replace(schedule, learning_rate=rate)
        return LongStream(
            name=name, data=data, network=built, schedule=paced, tasks=tasks[0], points=256
        )

    on_images = replace(schedule, epochs=epochs, learning_rate=3e-3)
    # Each rate is the one of 0.001, 0.003, 0.01 and 0.03 at which a fresh network learns best.
    streams = [
        replace(toy("wide tanh", wide, rate=3e-3, depth=3), tasks=tasks[2]),
        replace(toy("wide ReLU", wide, rate=1e-2, depth=3), tasks=tasks[2]),
        LongStream(name="images", data=data, network=network, schedule=on_images, tasks=tasks[1]),
        replace(toy("deep tanh", 10, rate=3e-3, depth=deep), tasks=max(tasks[2] // 2, 3)),
        toy("narrow ReLU", 10, rate=3e-2),
        toy("narrow tanh", 10, rate=3e-2),
    ]
    methods = {name: list(METHODS) for name in TREATED}
    if scale != "paper":
        methods = {
            "narrow ReLU": ["L2 to initial"],
            "images": ["L2 to initial", "continual backprop"],
        }
    found: list[Experiment] = []
    for stream in streams:
        for x in (methods | {"deep tanh": ["FTLE penalty"]}).get(stream.name, ()):
            found.append(replace(stream, name=f"{stream.name}: {x}", method=METHODS[x]))
        found.append(replace(stream, name=f"{stream.name}: plain"))
        found.append(replace(stream, name=f"{stream.name}: fresh", fresh=True))
    middling = replace(toy("middling tanh", 64, rate=3e-3, depth=3), tasks=max(tasks[2] // 4, 3))
    found += [replace(middling, name=f"mixing: {name}", method=x) for name, x in MIXINGS.items()]
    return [*found, *_pairs(middling), *_controls(middling)]


def _pairs(stream: LongStream) -> list[Pairs]:
    schedule = replace(stream.schedule, epochs=20 * stream.schedule.epochs)
    base = Pairs(name="", data=stream.data, network=stream.network, schedule=schedule)
    planted = {"features shrunk": -1.0, "features stretched": 1.0, "another start": 0.0}
    return [
        replace(base, name="pairs: same class"),
        replace(base, name="pairs: other class", same_class=False),
        *(replace(base, name=CONTROL + name, planted=x) for name, x in planted.items()),
    ]


def _controls(stream: LongStream) -> list[LongStream]:
    schedule = replace(stream.schedule, epochs=25, learning_rate=1e-2)
    base = replace(stream, tasks=2, fresh=True, schedule=schedule)

    def built(name: str, factor: float, draw: int = 0) -> LongStream:
        network = partial(stretched, width=128, factor=factor)
        return replace(base, name=CONTROL + name, network=network, draw=draw)

    return [
        built("sound", 1.0),
        built("sound again", 1.0, 1),
        built("collapsed", 1e-4),
        built("chaotic", 100.0),
    ]
