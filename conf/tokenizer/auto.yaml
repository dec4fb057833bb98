# The model's own tokenizer, unchanged.
path: null
