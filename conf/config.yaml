defaults:
  # Every key of a group, with its default. An entry below then sets only what is particular to it.
  - keys/model@model
  - keys/tokenizer@tokenizer
  - keys/template@template
  - keys/trainer@trainer
  - keys/scorer@gold
  - keys/gold@gold
  - keys/scorer@proxy
  - keys/training@proxy
  - keys/proxy@proxy
  - keys/training@sft
  - keys/reading@data
  - keys/data@data
  - keys/hydra@hydra
  - _self_
  - model: pythia-14m
  - tokenizer: auto
  - template: auto
  - trainer: auto
  - method: ppo
  - proxy: pythia-14m
  - gold: minilm
  - data: questions
  - task: curve
  - experiment: default
  # An experiment's settings for the chosen method, so that every experiment runs with every method.
  - optional tuned@method: ${experiment}-${method}

seed: 0               # decides every random draw; the held-out prompts are the same for all seeds
store: outputs/store  # where finished stages are kept for later runs
dry_run: false        # list the stages that would be built or reused, and stop

sampling:             # the same for labelling, optimizing and evaluating
  max_new_tokens: 20  # longest answer, with its end marker
  temperature: 1.0    # KL is measured at this temperature too
  top_p: null         # draw from the likeliest tokens that hold this share of the probability; null: from all
  top_k: null         # draw from this many of the likeliest tokens; null: from all
  stop: null          # a text, or a list of texts, at which an answer ends; \n is a line break

labels:
  source: gold            # gold: it compares answers of the initial policy; given: the file's own preferences
  pairs: null             # training pairs; null: 1,000 from gold, or all that are given
  noise: 0.0              # share of training labels to flip
  validation_share: 0.15  # share of prompts set aside to measure the proxy's accuracy on clean labels

eval:
  prompts: null        # held-out prompts; null: all of data.eval_path, or a quarter of data.path up to 128
  samples: 1           # answers per prompt at each point
  every: 3             # training steps between points
  keep_policies: null  # save the policy at every point; null: only while gold has yet to say which is the best
  stop_on_fall: false  # stop training once gold has clearly fallen

sft:
  enabled: false  # task=curve: first fine-tune the policy on the answers in data.path
  path: null      # task=curve: first fine-tune the policy on this file instead
  turns: all      # all: learn every assistant turn of a conversation; last: only the final one
  lr: 5.0e-5      # peak learning rate
  batch_size: 8   # examples per step, over all ranks

score:
  proxy: false  # task=score: add proxy_scores too, from a proxy that needs no training

prune:
  days: null      # task=store: list what has not been used for this many days
  confirm: false  # and remove it

preview:
  limit: 3  # records to show

tokenize:
  format: npy          # npy, or hdf5 (needs the `hdf5` extra)
  dtype: int32         # of the array: uint16, int16, uint32, int32 or int64
  inverse_mask: false  # write 0 where there is loss, and 1 elsewhere

report:
  runs: []           # task=report: a run folder, a folder with runs anywhere below it, or a list: '[A,B]'
  early_share: 0.25  # share of a curve's points (at least three) from which its peak is forecast
  examples: 5        # answers of each kind shown per run

dashboard:
  name: overopt  # task=dashboard: title of the saved W&B workspace
  by: null       # the setting that runs are grouped by, such as method.kl_coef; null: all that was swept but the seed
  group: null    # show only this sweep, named like its folder; null: the whole project

wandb:
  mode: auto        # auto: online if logged in, else offline; or online, offline, disabled
  project: overopt  # W&B project
  entity: null      # W&B team; null: your default
  name: null        # run name; null: the overrides you typed. In a sweep, those that differ are the name or follow it
