"""Decide, with no model, which feed items are worth a model call."""
