path: EleutherAI/pythia-31m
