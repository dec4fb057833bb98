name: checkpoints  # policies that were trained elsewhere, from the one that model.path names
path: null         # the folder that holds checkpoint-10, checkpoint-20…: full weights or LoRA adapters
beta: 0.1          # without a reward model, the proxy is beta · log(policy / initial policy)
