# Submit each job of the sweep to Slurm. On one node, overopt starts a rank for each GPU.
#   overopt -m hydra/launcher=slurm hydra.launcher.partition=NAME hydra.launcher.gpus_per_node=8 seed=0,1,2
# To use several nodes, set `nodes` to their number, and `tasks_per_node` to the number of GPUs on each.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 64
timeout_min: 720
max_num_timeout: 20  # a job that reaches its time limit saves its state, and is queued again this often
signal_delay_s: 120  # how long before the limit it is told to save; raise it if a step and a save take longer
setup:
  - export SLURM_KILL_BAD_EXIT=1  # when one task fails, end the others
