"""From a `Problem` to the engine's arrays. Expressions are read once, never once per sample."""
