"""Ways to prove a fleet: the chaos run, and the stand-in model server and processes that it uses."""
