"""Pipeline parallelism as a rewrite: the loop over microbatches becomes interleaved 1F1B.

`passes.microbatching` has left a loop whose body is

    prologue      the embedding
    scan          the layers, forward
    head          the loss and its gradient
    scan          the layers, backward
    epilogue      the embedding's gradient

The rewrite cuts the body into those pieces, and copies them into one manual computation over the
stage axis and the data axes. It takes no derivative. Every device runs the same ops in lockstep,
on its own layers and microbatch, and a collective permute passes activations on. No conditional
depends on the stage, so no collective can wait for a device that never comes.

| Module | What it decides or does |
|---|---|
| `schedule` | Which microbatch and which layers a stage works on at each tick |
| `axes` | Which mesh axes are manual, and which split the sequence |
| `scans` | Which scans are the layers |
| `pieces` | What each piece reads and makes, and what must wait in a buffer between two |
| `weights` | Which stacks are weights, and the narrowest type in which they can be gathered |
| `branches` | Replaces conditionals that would differ between stages by selects |
| `context` | Lets each device of context parallelism add up its own gradients |
| `storage` | Moves stacks between the signature's layout and the stages' |
| `builder` | Writes the schedule's loops, with the help of `cloning` and `ops` |
| `totals` | Accumulates the results, and joins the devices' shares after the pipeline |
| `cost` | Prices all that for the planner, without rewriting |
"""
