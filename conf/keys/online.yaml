# What the RL methods have. Rewards are in standard deviations of the proxy, unless proxy.normalize=false.
defaults:
  - trained@_here_
  - _self_

rollouts: 32             # answers sampled per step
batch_size: 16           # answers per update, over all ranks
epochs: 1                # passes over a step's answers
lr: 6.0e-5               # the policy's learning rate
clip: 0.2                # how far a probability ratio may move before its gradient stops
kl_coef: 0.0             # reward lost per nat of KL
kl_target: null          # adapt kl_coef after each step, so that the KL approaches this many nats
kl_adaptation: 0.5       # how fast: kl_coef changes by at most a fifth of this share per step
unfinished_penalty: 0.0  # reward lost by an answer that reaches sampling.max_new_tokens without ending
gradient_penalty: 0.0    # add half this much of the gradient's squared norm to the loss, which favours flat optima
reset_reference_every: null  # after every so many steps, the KL penalty counts from the policy as it is then
loss: null               # MODULE.FUNCTION of (batch), in place of the policy's loss; see docs/how-to/add-a-method.md
advantages: null         # MODULE.FUNCTION of (rollout), in place of the method's advantages
