# Settings shared by the direct methods, which train on the labelled pairs.
defaults:
  - trained@_here_
  - _self_
  - optional /tuned/direct@_here_: ${experiment}

warmup_steps: 5  # steps over which the learning rate grows from zero
batch_size: 32   # pairs per step, over all ranks
lr: 2.0e-5       # the policy's learning rate
beta: 0.1        # the implicit reward is beta · log(policy / initial policy)
