path: EleutherAI/pythia-14m
