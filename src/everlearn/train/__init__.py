"""The networks in torch: the ViT, its prompts and heads, and the loop that trains them."""
