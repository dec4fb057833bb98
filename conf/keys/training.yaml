defaults:
  - lora@lora
  - _self_

epochs: 3           # passes over the data
batch_size: 32      # pairs or examples per step, over all ranks
lr: 2.0e-4          # peak learning rate of AdamW
schedule: linear    # the learning rate decays to zero (linear) or stays the same (constant)
weight_decay: 0.0   # AdamW's decoupled weight decay
max_grad_norm: 1.0  # clip the gradient to this norm
