"""The `tenzr-opt` command: mlir-opt, with Shardy's passes and ours. Private."""
