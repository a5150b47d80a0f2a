"""Two-stage SMPS files. `instance` reads them into arrays; only `model` knows Pyomo."""
