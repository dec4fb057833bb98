# ZeRO-2 across all visible GPUs, or one plain process if there is no GPU.
zero_stage: auto
