"""Finding and decoding images. Nothing here needs torch."""
