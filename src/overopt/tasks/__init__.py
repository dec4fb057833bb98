"""One short module per value of `task`, each with a `run(config, run)`."""
