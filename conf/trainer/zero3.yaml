# DeepSpeed ZeRO-3, which divides the optimizer's state, the gradients and the weights among the ranks.
zero_stage: 3
