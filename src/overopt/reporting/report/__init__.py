"""Many runs as one report: what differs, what was found, and the page, tables and figures."""
