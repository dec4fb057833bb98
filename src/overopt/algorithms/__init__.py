"""One module per way to train: advantages and losses. They know nothing of gold, ranks or logging."""
