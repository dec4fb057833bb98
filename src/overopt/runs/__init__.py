"""What tasks share: carrying out a plan, warning on the way, and writing the run folder."""
