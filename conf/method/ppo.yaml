defaults:
  - /keys/online@_here_
  - _self_

name: ppo         # proximal policy optimization
value_lr: 3.0e-3  # the value head's learning rate at a hidden size of 128; it is scaled to suit any other
gamma: 1.0        # discount per token
gae_lambda: 0.95  # 1: plain returns; lower: lean more on the value head
