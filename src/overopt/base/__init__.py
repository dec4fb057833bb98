"""What every other package uses: errors, files, seeds, ranks, notes and progress, and the base of all settings."""
