"""The sources that come with the graph."""
