# Settings shared by the methods that pick from a pool of answers.
pool: 64       # answers sampled per held-out prompt
samples: null  # a file of candidates made elsewhere, in place of the sampled pool
