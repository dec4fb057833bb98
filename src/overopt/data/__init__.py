"""Record types, and the readers that turn files into them."""
