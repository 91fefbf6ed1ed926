"""The study's figures. Lines are means over seeds, and bands span the seeds."""

from functools import partial
from typing import Any

import pandas as pd

from case_studies.claims import CONTROL
from case_studies.figures import curves, dots, interval_table
from case_studies.heads_collapse.claims import lda
from case_studies.heads_collapse.experiments import BUFFERS, SCENARIOS, WATCHED
from case_studies.sweep import Results
from cl_interp.report.page import Figure, Section, Table

BUFFER = "buffer", "buffer (share of each old class)"


def sections(results: Results) -> list[Section]:
    """Forgetting, geometry, and what a better head could do."""
    return [_forgetting(results), _geometry(results), _heads(results)]


def _sweep(results: Results, table: str, sweep: str) -> pd.DataFrame:
    """The rows of one series of buffer sizes."""
    rows = results.tables[table].set_index("experiment")
    names = [f"{sweep}, {n}%" for n in BUFFERS]
    rows = rows.loc[[name for name in names if name in rows.index]].reset_index()
    return rows.assign(buffer=rows.experiment.str.rpartition(" ")[2])


def _by_buffer(rows: pd.DataFrame, columns: list[str], y: str, **layout: Any) -> Any:
    long = rows.melt(["seed", "buffer"], columns)
    return curves(long, BUFFER, ("value", y), "variable", xaxis_type="category", **layout)


def _forgetting(results: Results) -> Section:
    sweeps = [x.name.removesuffix(", 100%") for x in results.experiments if x.name.endswith("100%")]
    figures = [
        Figure(
            _by_buffer(
                _sweep(results, "forgetting", x), ["shallow", "deep"], f"{x}: forgetting (points)"
            ),
            f"The {x} scenario: what the network lost (shallow), and a refitted probe (deep).",
            half=True,
        )
        for x in sweeps
    ]
    columns = {
        "shallow (points)": ("forgetting", "shallow"),
        "deep (points)": ("forgetting", "deep"),
        "final accuracy (%)": ("final", "network"),
        "final probe (%)": ("final", "probe"),
    }
    rows = {
        x.name: {title: results.by_seed(x.name, *where) for title, where in columns.items()}
        for x in results.experiments
        if not x.name.startswith(CONTROL)
    }
    shallow, deep = (rows[WATCHED][f"{x} (points)"].mean() for x in ("shallow", "deep"))
    return Section(
        "Deep and shallow forgetting",
        f"With a 5% buffer in the class scenario, the network forgets {shallow:.0f} points and a "
        f"probe {deep:.0f}.",
        [*figures, Table(interval_table(rows, "run"), "Means with 95% intervals.")],
    )


def _geometry(results: Results) -> Section:
    epochs, means = (
        results.tables["epochs"].query("experiment == @WATCHED"),
        results.tables["means"],
    )
    epochs = epochs.assign(
        time=epochs.task * epochs.epoch.max() + epochs.epoch, name="task " + epochs.task.astype(str)
    )
    whole = _sweep(results, "measures", "class").query("task.isna() and images == 'all'")
    spectra = pd.concat(_sweep(results, "spectrum", x) for x in SCENARIOS[::2])
    spectra = spectra.query("buffer == '100%' and centring == 'global'")
    plain = means.query("experiment == 'class, 0%' and status != 'current'").eval(
        "share = 100 * share"
    )
    decays = means.query(
        "experiment in ('no decay', 'strong decay') and task == 0 and checkpoint > 0"
    )
    signal = results.tables["measures"].query(
        "task == 0 and (experiment == 'strong decay' and images == 'all'"
        " or experiment == 'strong decay, 10%' and (images == 'unreplayed' or checkpoint == 0))"
    )
    old = _sweep(results, "means", "class").query("status == 'old'")
    over_time = partial(curves, x=("checkpoint", "checkpoint"), xaxis_dtick=1)
    figures = [
        (
            curves(epochs, ("time", "epoch"), ("nc1", "NC1"), "name", yaxis_type="log"),
            "Collapse of the current task's classes, at 5%. Lower is tighter.",
        ),
        (
            over_time(whole, y=("nc2_cosines", "NC2 (cosines)"), by="buffer"),
            "All classes seen so far, by buffer. Zero is a perfect simplex.",
        ),
        (
            curves(
                spectra, ("place", "place"), ("singular_value", "singular value"), yaxis_type="log"
            ),
            "The class means' spectrum, with one head and with many. A cliff is lost rank.",
        ),
        (
            over_time(plain, y=("share", "share in the current means' span (%)"), by="status"),
            "Without replay. Lines that meet say that forgotten classes look unseen.",
        ),
        (
            over_time(old, y=("norm", "length of a centred mean"), by="buffer"),
            "Old classes' means, by buffer. A fall to zero is minority collapse.",
        ),
        (
            over_time(decays, y=("outside", "length outside the span")),
            "The first task's means outside the current means' span, without replay.",
        ),
        (
            over_time(signal, y=("snr", "signal-to-noise ratio"), yaxis_type="log"),
            "The first task's classes under strong weight decay. A floor is the paper's bound.",
        ),
    ]
    blocks = [Figure(figure, caption, half=True) for figure, caption in figures]
    return Section("Collapse", "The geometry of the training images' class means.", blocks)


def _heads(results: Results) -> Section:
    pairings = results.tables["lda"].query("experiment == @WATCHED")[["means", "covariance"]]
    scores = {
        f"{means} / {covariance}": lda(results, WATCHED, means, covariance)
        for means, covariance in pairings.drop_duplicates().itertuples(index=False)
    }
    scores["the network's head"] = results.by_seed(WATCHED, "final", "network")
    heads = ["head", "repaired", "probe"]
    repair = _sweep(results, "repair", "class")
    repair[heads] *= 100
    gain = repair.groupby("buffer", sort=False)[heads].mean().eval("repaired - head")
    gains = ", ".join(f"{x:+.1f} points at {buffer}" for buffer, x in gain.items())
    return Section(
        "Better heads on the same features",
        f"Head repair changes final accuracy by {gains}.",
        [
            Figure(
                dots(scores, "final accuracy (%)"),
                "LDA at 5%, by the source of its means / covariance.",
                True,
            ),
            Figure(
                _by_buffer(repair, heads, "final accuracy (%)"),
                "The network's head, the repaired head, and a probe on all the data.",
                half=True,
            ),
        ],
    )
