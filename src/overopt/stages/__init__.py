"""One module per stage, with its plan beside its body. A body imports torch itself, so that plans need none."""
