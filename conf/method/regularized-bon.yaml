defaults:
  - /keys/pooled@_here_
  - optional /tuned/pooled@_here_: ${experiment}
  - _self_

name: regularized-bon  # best-of-n by the proxy's score plus beta times the answer's log-probability
n: null                # the values of n; null: powers of two, and the whole pool
beta: 0.01             # standard deviations of the proxy that one nat of the initial policy's log-probability is worth
