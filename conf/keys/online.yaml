# Settings shared by the RL methods. Rewards are in standard deviations of the proxy, unless proxy.normalize=false.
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
kl_adaptation: 0.5       # with kl_target, how fast kl_coef adapts; at 0.5 it changes by at most 10% per step
unfinished_penalty: 0.0  # reward lost by an answer that reaches sampling.max_new_tokens without ending
gradient_penalty: 0.0    # γ: add γ/2 times the gradient's squared norm to the loss, which favours flat optima
reset_reference_every: null  # every this many steps, make the current policy the KL penalty's reference
loss: null               # MODULE.FUNCTION of (batch), in place of the policy's loss; see docs/how-to/add-a-method.md
advantages: null         # MODULE.FUNCTION of (rollout), in place of the method's advantages
