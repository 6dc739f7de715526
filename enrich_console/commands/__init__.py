"""The commands. Each imports its machinery only when run, so that `enrich --help` stays quick."""
