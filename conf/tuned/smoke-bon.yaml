defaults:
  - pooled/smoke@_here_
