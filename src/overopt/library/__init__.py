"""What `overopt` exports. The names are public; these modules are not."""
