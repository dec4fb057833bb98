name: ppo              # proximal policy optimization
steps: 42              # rounds of sampling and updating
rollouts: 32           # answers sampled per step, each for another prompt
batch_size: 16         # answers per update, over all ranks
epochs: 1              # passes over a step's answers
lr: 6.0e-5             # the policy's learning rate
warmup_steps: 30       # steps over which both learning rates grow from zero
value_lr: 3.0e-3       # the value head's learning rate
kl_coef: 0.0           # reward lost per nat of KL, in standard deviations of the proxy
clip: 0.2              # how far a probability ratio may move before its gradient stops
gamma: 1.0             # discount per token
gae_lambda: 0.95       # 1: plain returns; lower: lean more on the value head
max_grad_norm: 1.0     # clip the gradient to this norm
