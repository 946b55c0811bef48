"""Parts that choose which tokens a training pass sees."""
