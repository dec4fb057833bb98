path: distilbert/distilgpt2
