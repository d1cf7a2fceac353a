"""A module read as a model: named arguments, results and values. Private."""
