"""The functions that build stages. Each takes a `Job` and the inputs that its key was made from."""
