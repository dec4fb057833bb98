defaults:
  - /keys/online@_here_
  - _self_

name: rloo               # REINFORCE with a leave-one-out baseline
group_size: 4            # answers to each prompt, which are each other's baseline
batch_size: ${.rollouts}  # answers per update; one update a step keeps it on-policy
