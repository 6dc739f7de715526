"""One module for each group of actions. Its `router` is served under /api, with nothing to register.

A module may also have `async def watch(backend)`. The monitor then calls it with each reading, and the panel finds
the result in `reports`, under the module's name. So a section costs the same for one viewer as for a hundred.
"""
