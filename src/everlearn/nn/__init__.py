"""The ViT and the trained parts in torch, for gradients, the papers' passes and GPUs."""
