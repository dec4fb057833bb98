path: EleutherAI/pythia-160m
