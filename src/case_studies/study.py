"""A case study: experiments at three scales, claims on their results, and figures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from case_studies.claims import RULE, WANTED_SEEDS, Claim, Control, Interval, claims_table
from case_studies.sweep import Experiment, Results, collect, run_jobs
from cl_interp import Team
from cl_interp.errors import require_one_of
from cl_interp.report.page import Section, Table, notebook_frame, page
from cl_interp.report.publishing import PAGE_FILES, publish_page
from cl_interp.store.folder import Folder

FORMAT = 1
SEEDS = {"smoke": 1, "cpu": WANTED_SEEDS, "paper": WANTED_SEEDS}
"""The scales, and how many seeds each has by default."""


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a study found. In a notebook it displays as the report."""

    results: Results
    claims: pd.DataFrame
    sections: Sequence[Section]
    html: str

    def _repr_html_(self) -> str:
        return notebook_frame(self.html)


@dataclass(frozen=True)
class CaseStudy:
    """To extend one, `dataclasses.replace` any of its three functions."""

    title: str
    experiments: Callable[[str], Sequence[Experiment]]
    """The experiments at a scale, the slowest first."""
    claims: Callable[[Results], Sequence[Claim]]
    sections: Callable[[Results], Sequence[Section]]

    def run(
        self,
        out: str | Path,
        scale: str = "smoke",
        seeds: int | None = None,
        data: str | None = None,
    ) -> Outcome | None:
        """Do the jobs that are not yet done, and report. Under `torchrun` the processes share the
        jobs, and all but the first return None."""
        seeds, team = _seeds(scale, seeds), Team.launched()
        Folder(out).require_free(PAGE_FILES)
        run_jobs(self.experiments(scale), seeds, Path(out), data)
        team.wait()
        return self.report(out, scale, seeds) if team.leads else None

    def report(self, out: str | Path, scale: str = "smoke", seeds: int | None = None) -> Outcome:
        """Write `report.html` and `summary.json` from the finished jobs alone."""
        seeds = _seeds(scale, seeds)
        results = collect(self.experiments(scale), seeds, Path(out))
        claims = self.claims(results)
        table = claims_table(claims)
        drawable = results.jobs.experiment.nunique() == len(results.experiments)
        sections = [
            Section("Claims", _tally(claims, results, scale), _claims_blocks(table)),
            *(self.sections(results) if drawable else ()),
            _jobs_section(results),
        ]
        summary = {
            "format": FORMAT,
            "title": self.title,
            "scale": scale,
            "seeds": seeds,
            "claims": [_plain(claim) for claim in claims],
            "jobs": results.jobs.to_dict("records"),
            "missing": results.missing,
        }
        html, folder = page(self.title, sections), Folder(out)
        tables = {f"tables/{name}.csv": x.to_csv(index=False) for name, x in results.tables.items()}
        publish_page(folder, html, summary, tables)
        return Outcome(results, table, sections, html)


def _seeds(scale: str, seeds: int | None) -> int:
    require_one_of("scale", scale, SEEDS)
    return SEEDS[scale] if seeds is None else seeds


def _tally(claims: Sequence[Claim], results: Results, scale: str) -> str:
    count = Counter(claim.verdict for claim in claims)
    sentence = (
        f"Of {len(claims)} claims at {scale} scale: {count['holds']} hold, "
        f"{count['does not hold']} do not, {count['inconclusive']} inconclusive, "
        f"{count['not tested']} not tested."
    )
    if scale == "smoke":
        sentence += " This scale only shows that the study runs; its numbers mean nothing."
    elif (seeds := results.jobs.seed.nunique()) < WANTED_SEEDS:
        sentence += f" Only {seeds} of the usual {WANTED_SEEDS} seeds were run."
    if results.missing:
        sentence += f" {len(results.missing)} jobs have not finished; run the command again."
    return sentence


def _claims_blocks(table: pd.DataFrame) -> list[Table]:
    controls = ["positive control", "negative control"]
    return [
        Table(table.drop(columns=controls), RULE, whole=True),
        Table(
            table.loc[table.seeds > 0, ["claim", *controls]],
            "The same measures on the controls. The claim is true of the positive one by "
            "construction, and false of the negative one.",
            whole=True,
        ),
    ]


def _jobs_section(results: Results) -> Section:
    jobs = results.jobs
    sentence = (
        f"{len(jobs)} jobs took {jobs.seconds.sum() / 60:.1f} minutes in all, on: "
        f"{'; '.join(jobs.device.unique())}. Data: {'; '.join(jobs.data.unique())}."
    )
    unfinished = [f"Not finished: {name}, seed {seed}." for name, seed in results.missing]
    return Section("Jobs", sentence, [Table(jobs), *unfinished], folded=True)


def _plain(claim: Claim) -> dict[str, Any]:
    def numbers(values: pd.Series) -> dict[str, Any]:
        return {
            "values": {str(seed): x for seed, x in values.items()},
            **asdict(Interval.of(values)),
        }

    def control(found: Control | None) -> dict[str, Any] | None:
        return {"name": found.name, **numbers(found.values)} if found else None

    controls = {"positive": control(claim.positive), "negative": control(claim.negative)}
    return (
        vars(claim)
        | numbers(claim.values)
        | controls
        | {"verdict": claim.verdict, "untested": claim.untested}
    )
