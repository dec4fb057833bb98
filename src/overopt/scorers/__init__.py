"""Everything that gives a reward."""
