"""What is known of each custom call: its dimensions, what may be split, and its flops. Private.

XLA cannot look inside a kernel, so it can neither partition one nor count its work. `lookup` tries
each source of that knowledge in turn: a plan's `declaration`, `cudnn` attention, `pallas`,
`scaled_matmul`, `linear_algebra`, and the call's own `sdy.sharding_rule`. `tenzr-split-kernels` and
the cost model both go by its answer.
"""
