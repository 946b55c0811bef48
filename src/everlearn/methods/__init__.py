"""Methods as recipes of parts, and the one loop that trains them."""
