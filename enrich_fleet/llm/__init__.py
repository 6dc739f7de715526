"""Talking to the model pool: `client` is what handlers use, `gateway` is the HTTP underneath it."""
