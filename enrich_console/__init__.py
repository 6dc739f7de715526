"""The `enrich` command, and the services that it can run on one machine."""
