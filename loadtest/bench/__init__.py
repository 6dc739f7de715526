"""`enrich bench`: each of the `cases` runs real processes on a `site` of its own, against the stand-in `pool`."""
