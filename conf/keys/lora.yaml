rank: null     # train LoRA adapters of this rank, and save the merged model; null: train all weights
alpha: 16      # the adapters' output is scaled by alpha / rank
targets: null  # names of the layers to adapt; null: every linear layer except the output layer
