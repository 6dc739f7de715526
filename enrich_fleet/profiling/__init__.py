"""Where jobs' time and tokens go: `stages` times one run, `summary` adds runs up, `store` keeps and `report` reads."""
