"""Gradient accumulation as a rewrite: the part of a step that reads the batch becomes a loop.

    h = tanh(x @ w)            for m in range(count):
    g = h.T @ dy         ->        h = tanh(x[m::count] @ w)
    w = w - g                      g += h.T @ dy[m::count]
                               w = w - g

| Stage | Module | Result |
|---|---|---|
| Inline | `flatten_calls`, `op_tree` | The step as one tree of ops |
| Forward | `batch_flow` | Which values hold rows of the batch, and which are partial results |
| | `cheap_totals`, `loop_fission` | Which totals are computed first |
| Backward | `demand` | Which other values need only be made for one microbatch, such as a mask |
| Place | `placement` | The ops before the loop, in it and after it |
| Rewrite | `loop_builder`, `resize` | The loop, its slices and its accumulators |

The analyses know an op by its `dimensions` and its `linearity`, and refuse one that has neither.

No op of the step is dropped. Each is moved and resized, and remembers its place, and
every op that is added has a marker. So `merge` can take the loop away again, and a plan's rules are
always matched against the step as it was written.
"""
