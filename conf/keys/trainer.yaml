# How a run executes. Nothing here changes what it computes, beyond rounding.
zero_stage: auto          # DeepSpeed ZeRO stage; null: plain PyTorch; auto: 2 with a GPU or several processes
processes: null           # ranks to start; null: one per visible GPU, or one
micro_batch_tokens: 2048  # padded tokens per forward pass, in training and scoring
sampling_batch_size: 128  # answers sampled at a time
