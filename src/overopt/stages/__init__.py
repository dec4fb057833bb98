"""One module per stage, with its plan and its body. Plans check all input before any long work."""
