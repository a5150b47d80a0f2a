"""Timings beside the fastest peer whose answer is right. Run `python -m benchmarks --help`."""
