"""Read a source page by page: as a chain of jobs, or inline."""
