"""Models from a function that builds one scenario, and how its numbers follow the data."""
