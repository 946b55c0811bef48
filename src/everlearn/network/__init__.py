"""The parts joined with a backbone and an engine."""
