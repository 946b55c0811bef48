"""Settings, and the methods by name."""
