"""MLIR itself: contexts, modules and native pipelines. Private."""
