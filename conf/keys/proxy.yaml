train: null              # train it on the labels; null: unless it is a reward model already
freeze_embeddings: true  # leave the token embeddings as they are
score_l2: 0.001          # penalty on squared scores, which keeps them near zero
