"""Everything that samples."""
