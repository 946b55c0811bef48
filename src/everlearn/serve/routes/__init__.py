"""The service's routes. None takes a path: images come as uploads, or from its own cameras."""
