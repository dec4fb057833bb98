"""The store: stages, their keys, their builds, and the saved states of unfinished ones."""
