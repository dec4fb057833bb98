# What the methods that pick from a pool of answers have.
pool: 64       # answers sampled per held-out prompt
samples: null  # a file of candidates made elsewhere, in place of the sampled pool
