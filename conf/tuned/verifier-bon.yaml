defaults:
  - pooled/verifier@_here_
