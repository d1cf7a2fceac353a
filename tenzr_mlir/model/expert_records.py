"""What `passes/experts/` leaves in a module, for the code that reads the module later."""

EXPERTS = "tenzr.experts"
"""On the module: its mixtures of experts were rewritten, which cannot be undone."""
GLOBAL_ROUTING = "tenzr.global_routing"
"""On the module: for each sort by expert that had to stay, a sentence that says why."""
EXPERT_SHARDS = "tenzr.expert_shards"
"""On a manual computation: its ragged dot has room for the rows of so many devices."""
