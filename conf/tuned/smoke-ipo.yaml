defaults:
  - direct/smoke@_here_
