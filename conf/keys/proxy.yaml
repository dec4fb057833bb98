train: null              # train the proxy on the labels; null: train it unless it is already a reward model
freeze_embeddings: true  # don't train the token embeddings
score_l2: 0.001          # weight of a penalty on squared scores, which keeps them near zero
members: 1               # how many proxies to train as an ensemble, or a list of scorers: 'proxy.members=[A,B]'
shared_head: true        # all members start from the same new head, which combine=weights needs
combine: mean            # how members become one reward: mean, worst, uncertainty, weights or sum (see docs/mitigations.md)
coefficients: null       # combine=sum: a weight for each member, as in 'proxy.coefficients=[1,0.2]'; null: all 1
uncertainty_weight: 0.5  # combine=uncertainty: the reward is the members' mean minus this much of their variance
normalize: true          # give each member mean 0 and variance 1 on the initial policy's answers
length_penalty: 0.0      # subtracted per answer token; with normalize, it is in standard deviations of a member
shaping: none            # RL trains on a changed reward: none, clip, logsigmoid or par. The curve shows the unchanged one
clip_at: 1.0             # shaping=clip: keep the reward within this many standard deviations of its initial mean
steepness: 1.0           # shaping=logsigmoid or par: multiplies the proxy's raw scores inside the sigmoid
shaping_answers: 5       # shaping=logsigmoid or par: how many initial answers to a prompt its reward is compared with
