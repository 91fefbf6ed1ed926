"""A study whose jobs only note that they ran. As a script, it runs into the folder named."""

import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from case_studies.claims import Claim, Control
from case_studies.data import DIGITS, Data
from case_studies.study import CaseStudy
from case_studies.sweep import Experiment

RAN = []
FEW = Data(DIGITS, 2, 2, size=8)


@dataclass(frozen=True, kw_only=True)
class Count(Experiment):
    data: Data = FEW
    value: int = 1
    together: str = ""

    def run(self, images, seed, scratch):
        RAN.append((self.name, seed))
        if self.together:
            with Path(self.together).open("a") as log:
                log.write(os.environ["RANK"])
            deadline = time.monotonic() + 120
            while len(set(Path(self.together).read_text())) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
        return {"values": pd.DataFrame({"x": [10 / self.value + seed, None]})}


def study(*experiments):
    def claims(results):
        controls = {
            "positive": Control("1", pd.Series([1.0] * 3)),
            "negative": Control("0", pd.Series([0.0] * 3)),
        }
        return [
            Claim(x.name, "x", results.by_seed(x.name, "values", "x"), 0, **controls)
            for x in experiments
        ]

    return CaseStudy("Counting", lambda scale: experiments, claims, lambda results: [])


if __name__ == "__main__":
    out = sys.argv[1]
    study(*(Count(name=x, together=f"{out}/log") for x in "ab")).run(out, "cpu", 3)
