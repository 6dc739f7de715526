"""From files, pages and repositories to nodes and edges."""
