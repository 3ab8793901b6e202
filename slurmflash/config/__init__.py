"""Typed settings. `schema` declares them; `load` reads them through Hydra, which only commands need."""
