"""How much of the gap between a run's head and a full-data probe each repair closes."""

import argparse
from pathlib import Path
from statistics import fmean

import cl_interp
from cl_interp.analyses import probes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="a class-incremental run from examples/split_cifar/train.py"
    )
    run = parser.parse_args().run
    context = cl_interp.record(run / "study.toml", run / "out")
    findings, last = probes.ANALYSIS.compute(context), context.layout.tasks[-1]

    def repaired(history: int) -> float:
        head, scores = probes.repair(context, history=history), []
        for task in context.layout.tasks:
            picked = context.layout.predict(
                head(context.activations(last, task, "test")), task, last
            )
            scores.append(float((picked == context.rows(task, "test").targets).double().mean()))
        return fmean(scores)

    found = findings.summary["repair"]
    lda = findings.tables["lda"].set_index(["means", "covariance"]).accuracy
    scores = {
        "the network's head": found["head"],
        "probe on the buffer": findings.tables["sizes"].set_index("images").accuracy["buffer"],
        "nearest buffer mean": lda["buffer", "identity"],
        "repaired, history=1": repaired(1),
        "repaired": found["repaired"],
        "probe on all the data": found["probe"],
    }
    for name, score in scores.items():
        closed = (score - found["head"]) / (found["probe"] - found["head"])
        print(f"{name:24}{score:7.1%}{closed:6.0%} of the gap")


if __name__ == "__main__":
    main()
