"""Plans, and what they mean for a model. Decides; never rewrites. Private."""
