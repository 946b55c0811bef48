"""The local service, and the page to teach from."""
