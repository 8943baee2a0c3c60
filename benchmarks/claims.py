"""Runs of the memorization recipe that differ in their seed, side by side.

python benchmarks/claims.py runs/blogs-*
"""

import sys

import pandas as pd

from privlens import load_results

LEAKS = ["exposure", "tab", "subgroup.gap"]
MEASURES = ["perplexity", *LEAKS, "author.accuracy", "author.accuracy.mean", "training.slowdown"]


def spread(values):
    digits = 0 if values.mean() > 100 else 1 if values.max() > 2 else 3
    return f"{values.mean():.{digits}f} ({values.min():.{digits}f} to {values.max():.{digits}f})"


if __name__ == "__main__":
    runs = [load_results(folder) for folder in sys.argv[1:]]
    table = pd.concat(run.table[run.table.measure.isin(MEASURES)] for run in runs)
    print(table.groupby(["arm", "measure"], sort=False).value.agg(spread).unstack(sort=False).to_string())
    for measure in (measure for measure in LEAKS if {measure, "perplexity"} <= set(table.measure)):
        pairs = pd.concat({number: run.matched(measure) for number, run in enumerate(runs)}, names=["run"])
        pairs = pairs[~pairs["first"].str.startswith("dp") & pairs["second"].str.startswith("dp")]
        pairs = pairs.droplevel(1).sort_values(["first", "second"]).round(3)
        print(f"\n{measure} at equal perplexity\n{pairs.to_string()}")
