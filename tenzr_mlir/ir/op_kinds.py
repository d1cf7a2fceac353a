"""The kinds of op that code refers to by name. `graph/op_table.py` says what each op does."""

# Control flow.
BARRIER = "stablehlo.optimization_barrier"
BRANCHES = ("stablehlo.case", "stablehlo.if")
CALL = "func.call"
MANUAL = "sdy.manual_computation"
NESTED_COMPUTATIONS = (MANUAL, "sdy.named_computation")
TERMINATORS = ("func.return", "stablehlo.return", "sdy.return")
WHILE = "stablehlo.while"
DATA_FLOW_EDGE = "data_flow_edge"
"""In the op graph, it passes one value into or out of a loop, a branch, a barrier or a function."""

# Shardings.
CONSTRAINT = "sdy.sharding_constraint"
RESHARD = "sdy.reshard"
"""What Shardy's propagation makes of a sharding constraint."""
CONSTRAINTS = (CONSTRAINT, RESHARD)
SHARDING_GROUP = "sdy.sharding_group"
"""Values in the same group get the same sharding. Propagation removes these ops."""

ADD = "stablehlo.add"
BROADCAST = "stablehlo.broadcast_in_dim"
COMPARE = "stablehlo.compare"
COMPOSITE = "stablehlo.composite"
CONCATENATE = "stablehlo.concatenate"
CONSTANT = "stablehlo.constant"
CONVERT = "stablehlo.convert"
CONVOLUTION = "stablehlo.convolution"
CUSTOM_CALL = "stablehlo.custom_call"
CUSTOM_CALLS = (CUSTOM_CALL, "mhlo.custom_call")
DOTS = ("stablehlo.dot_general", "stablehlo.dot")
DYNAMIC_SLICE = "stablehlo.dynamic_slice"
GATHER = "stablehlo.gather"
IOTA = "stablehlo.iota"
MULTIPLY = "stablehlo.multiply"
PAD = "stablehlo.pad"
REDUCE = "stablehlo.reduce"
REDUCE_WINDOW = "stablehlo.reduce_window"
RESHAPE = "stablehlo.reshape"
REVERSE = "stablehlo.reverse"
SCATTER = "stablehlo.scatter"
SELECT = "stablehlo.select"
SELECT_AND_SCATTER = "stablehlo.select_and_scatter"
SLICE = "stablehlo.slice"
SORT = "stablehlo.sort"
TRANSPOSE = "stablehlo.transpose"
UPDATE_SLICE = "stablehlo.dynamic_update_slice"

# XLA keeps these as single instructions. `graph.like_xla` writes each as a custom call
# with this target, and the importer takes the target for the op's kind.
RAGGED_DOT = "chlo.ragged_dot"
SCAN = "chlo.scan"
TOP_K = "mhlo.topk"

EXPERT_DOT = "tenzr.expert_dot"
"""The target of a custom call that exists only while `passes/experts/` rewrites a step."""
