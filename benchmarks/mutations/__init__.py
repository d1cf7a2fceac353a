"""Tests `tz.check` itself: it must pass right plans, and fail programs with a fault put in."""
