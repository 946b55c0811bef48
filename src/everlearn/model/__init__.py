"""What a model is: its card, history and arrays, and the file that holds them."""
