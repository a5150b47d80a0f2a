"""Draws the README's picture from synthetic data. Run `python -m docs.picture`."""

from pathlib import Path

from matplotlib.figure import Figure

import pyomo_dro as dro
from models.newsvendor import build, synthetic

model = build(synthetic(n=60))
figure = Figure(figsize=(10, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
dro.plot_weights(dro.solve(model, dro.KL()), ax=left)
dro.plot_profile(dro.profile(model), dro.confidence_interval(model), ax=right)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
