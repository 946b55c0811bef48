"""Adding up the class statistics of several models, or of two classes."""
