"""What each kind of method keeps, and how it learns a task."""
