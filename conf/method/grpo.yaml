defaults:
  - /keys/online@_here_
  - _self_

name: grpo     # group relative policy optimization
group_size: 4  # answers to each prompt, which are each other's baseline
