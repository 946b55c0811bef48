"""Everything that exists only for files of formats 1 and 2. Its constants must never change."""
