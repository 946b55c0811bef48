"""Parts that turn features into class scores."""
