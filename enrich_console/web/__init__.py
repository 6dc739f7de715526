"""The REST API and the panel. docs/panel.md says how to add an endpoint or a section."""
