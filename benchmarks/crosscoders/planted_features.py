"""How many planted features a dictionary finds with 4x too many latents and a k 2.5x too large.

There are 256 features in two checkpoints, six active on an average row. Between the checkpoints
each one's length changes by a ratio from 0.3 to 1.2, and it turns by up to 56 degrees.
"""

import argparse
import sys
from pathlib import Path

from crosscoders import Config, train

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.crosscoders.planted import planted, recovery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 32])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print("| width | seed | found | error in length ratio | error in angle |")
    for width in args.widths:
        for seed in range(args.seeds):
            x, truth = planted(rows=40_000, features=256, width=width, active=6, seed=seed)
            found, ratio, angle = recovery(train(x, Config(latents=1024, k=15, seed=seed)), truth)
            print(f"| {width} | {seed} | {found:.1%} | {ratio:.3f} | {angle:.2f} |", flush=True)


if __name__ == "__main__":
    main()
