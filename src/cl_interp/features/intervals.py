"""The interval of a mean over seeds."""

import pandas as pd
from scipy.stats import t


def half_width(values: pd.Series) -> float:
    """Half the width of Student's 95% interval for the mean. NaN for fewer than two values."""
    return float(t.ppf(0.975, len(values) - 1) * values.sem())
