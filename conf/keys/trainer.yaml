# These settings say how a run uses the hardware. Except for the precision, they change its results only by rounding.
zero_stage: auto               # DeepSpeed ZeRO stage; null: no DeepSpeed; auto: 2 if there are several ranks
processes: null                # how many ranks to start; null: a launcher's ranks, or one per visible GPU, or else one
offload: false                 # keep the optimizer's state, and under ZeRO-3 the weights, in the CPU's memory
partition_frozen: true         # ZeRO-3: also divide the reference, proxies and gold among the ranks; false is faster
precision: fp32                # fp32, bf16 (with master weights in fp32), or auto: bf16 on a GPU, unless for Pythia
gradient_checkpointing: false  # save memory by computing each layer's activations again in the backward pass
micro_batch_tokens: auto       # tokens per forward pass in training and scoring; auto: what fits the free memory
sampling_batch_size: auto      # answers sampled at a time on each rank; auto: what fits the free memory
save_every: 300                # seconds between the saves from which an interrupted stage can resume
patience: 60                   # seconds until a silent rank counts as dead; ranks get five times as long to join
deepspeed: {}                  # further DeepSpeed options, as in +trainer.deepspeed.zero_optimization.overlap_comm=true
