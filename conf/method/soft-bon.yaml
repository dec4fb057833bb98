defaults:
  - /keys/pooled@_here_
  - optional /tuned/pooled@_here_: ${experiment}
  - _self_

name: soft-bon  # soft best-of-n: draw n answers, and pick one by the softmax of their proxy scores
n: null         # the values of n; null: powers of two, and the whole pool
sharpness: 2.0  # λ, which multiplies the scores, in standard deviations of the proxy; a large one gives best-of-n
