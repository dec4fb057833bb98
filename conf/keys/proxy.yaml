train: null              # train it on the labels; null: unless it is a reward model already
freeze_embeddings: true  # leave the token embeddings as they are
score_l2: 0.001          # penalty on squared scores, which keeps them near zero
members: 1               # how many to train, each in another data order; or a list of models: 'proxy.members=[A,B]'
shared_head: true        # all members start from the same new head, which combine=weights needs
combine: mean            # mean, worst, uncertainty (the mean less the weighted variance), or weights (one averaged model)
uncertainty_weight: 0.5  # λ of combine=uncertainty
normalize: true          # give each member mean 0 and variance 1 on the initial policy's answers
length_penalty: 0.0      # reward lost per answer token; if normalized, in standard deviations of a member
