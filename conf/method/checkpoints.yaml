name: checkpoints  # policies that were trained elsewhere, from the one that model.path names
path: null         # the folder that holds checkpoint-10, checkpoint-20…: full weights or LoRA adapters
beta: 0.1          # without a reward model, the proxy is beta · log(policy / initial policy)
watch: false       # follow a training that is still going, and measure its checkpoints as they arrive
poll_seconds: 10   # when watching, the time between two looks at the folder
idle_minutes: 120  # when watching, end if no checkpoint arrives for this long; null: never
