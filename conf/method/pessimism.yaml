defaults:
  - /keys/pooled@_here_
  - optional /tuned/pooled@_here_: ${experiment}
  - _self_

name: pessimism  # maximize the proxy's reward minus beta times the χ² divergence from the initial policy
betas: [4, 2, 1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.005]  # one for each point, in standard deviations of the proxy
