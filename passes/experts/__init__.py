"""Running a dropless mixture of experts, written for one device, on many.

The source sorts all its tokens by expert, which no device can do with its own tokens alone:

    order = argsort(experts)
    y = ragged_dot(x[order // k], w, bincount(experts))[argsort(order)]

The rewrite has two halves. The first takes the sort out, and leaves an *expert dot*, in which each
row names its expert. That op treats every row on its own, so propagation, remat, microbatches and
the planner need know no more of it than of a matmul:

    y = expert_dot(repeat(x, k), w, experts)

The second half runs after all other rewrites. It has each device group its own rows by expert.

| Module | What it does |
|---|---|
| `rewrite` | Runs the halves, records them in the module, and has the pass |
| `detection` | Tells cheaply whether a module may have a ragged dot |
| `ragged_dots` | Gives all the forms in which JAX exports a ragged dot one form |
| `padding` | Takes out rows that pad a ragged dot to whole tiles |
| `proof` | Proves that the results do not depend on the order of the sorted rows |
| `indices`, `counts` | Tell the proof what an index holds, and what the group sizes count |
| `lookups`, `equal_values` | Tell it what an op does to rows, and which values are equal |
| `unsort` | Takes the sort out |
| `layout` | Decides which axes split the rows, the experts and the features |
| `lowering` | Replaces the expert dots by manual computations |
| `devices` | Builds a manual computation and its collectives |
| `blocks` | Builds what one device does in those: routing, and the grouped matmul |
| `exchange` | Moves tokens between devices where they are smallest, and not k times each |
| `rowwise` | Copies an op for another number of rows, for the exchange |
| `tensors` | Builds single ops |
"""
