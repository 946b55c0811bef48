"""The ViT, and the checkpoints that fill it."""
