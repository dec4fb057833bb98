name: bon      # best-of-n
pool: 64       # answers sampled per held-out prompt
n: null        # the values of n; null: powers of two, and the whole pool
samples: null  # a file of candidates made elsewhere, in place of the sampled pool
