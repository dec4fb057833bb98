# How a run executes. But for the precision, nothing here changes what it computes beyond rounding.
zero_stage: auto               # DeepSpeed ZeRO stage; null: plain PyTorch; auto: 2 with a GPU or several processes
processes: null                # ranks to start; null: one per visible GPU, or one, or those that a launcher started
offload: false                 # keep the optimizer's state, and under ZeRO-3 the weights, in the CPU's memory
partition_frozen: true         # ZeRO-3: partition the reference, proxies and gold too; false is faster
precision: fp32                # or bf16, with fp32 master weights
gradient_checkpointing: false  # keep only each layer's input, and compute the rest again for the backward pass
micro_batch_tokens: 2048       # padded tokens per forward pass, in training and scoring
sampling_batch_size: 128       # answers sampled at a time
save_every: 300                # seconds between the saved states that an interrupted stage goes on from
deepspeed: {}                  # further DeepSpeed options, as in +trainer.deepspeed.zero_optimization.overlap_comm=true
