defaults:
  - /keys/pooled@_here_
  - _self_

name: bon  # best-of-n
n: null    # the values of n; null: powers of two, and the whole pool
