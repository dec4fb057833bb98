defaults:
  # The files in keys/ list every setting of a group with its default. The entries below change only some of them.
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
  # tuned/ holds an experiment's settings for each method, so that any experiment can run with any method.
  # The direct methods share tuned/direct/EXPERIMENT.yaml, and those that pick from a pool share tuned/pooled/.
  - optional tuned@method: ${experiment}-${method}

seed: 0               # decides every random draw; the held-out prompts are the same for all seeds
store: outputs/store  # where finished stages are kept for later runs
dry_run: false        # only list the stages that would be built or reused, without running them

metrics: {}  # further scorers, measured and never optimized: +metrics.NAME._target_=… or +gold@metrics.NAME=ENTRY

sampling:             # these apply alike to labelling, optimizing and evaluating
  max_new_tokens: 20  # the most tokens in an answer, including its end marker
  temperature: 1.0    # KL is measured at this temperature too
  top_p: null         # draw only from the likeliest tokens that make up this share of the probability; null: off
  top_k: null         # draw only from this many of the likeliest tokens; null: off
  stop: null          # a text, or a list of texts, at which an answer ends; \n is a line break
  url: null           # an OpenAI-compatible server that writes the answers in place of `model`; for bon, soft-bon and pessimism
  served_model: null  # the policy's name at that address
  api_key: null       # sent to that address alone; refer to the environment: 'sampling.api_key=${oc.env:NAME}'
  arguments: {}       # further fields of each request, as in +sampling.arguments.min_p=0; null leaves a field out
  concurrency: null   # requests at one time; null: 16
  timeout: null       # seconds for a request; null: 180
  retries: 5          # further tries of a request that failed

labels:
  source: gold            # gold: gold labels pairs of the initial policy's answers; given: use the data's own labels
  pairs: null             # how many pairs to train on; null: 1,000 if gold labels them, or else all that are given
  noise: 0.0              # share of training labels to flip
  validation_share: 0.15  # share of prompts set aside to measure the proxy's accuracy; their labels are never flipped

iterate:               # iterated RLHF: retrain the proxy for what the policy has become, and optimize again
  rounds: 1            # how many times to train a proxy and optimize against it
  labels: gold         # gold: label new pairs of the last policy's answers; reweighted: reweight the first pairs
  data: all            # train each new proxy on the pairs of `all` rounds, or of the `last` one
  start: initial       # each round optimizes the `initial` policy anew, or goes on from the `last` round's
  weight_power: 0.001  # labels=reweighted: the power of the importance weights; 1 corrects in full, and is very noisy

eval:
  prompts: null        # how many prompts to hold out; null: all of data.eval_path, or a quarter of data.path up to 128
  samples: 1           # answers per prompt at each point of the curve
  every: 3             # training steps between points
  keep_policies: null  # save the policy at every point; null: only if gold scores after training, to find the best
  stop_on_fall: false  # stop training once gold has clearly fallen
  slice_by: null       # a field of the data; each of its values gets a curve and a verdict of its own

sft:
  enabled: false  # task=curve: first fine-tune the policy on the answers in data.path
  path: null      # task=curve: first fine-tune the policy on this file instead
  turns: all      # all: learn every assistant turn of a conversation; last: only the final one
  lr: 5.0e-5      # peak learning rate
  batch_size: 8   # examples per step, over all ranks

score:
  proxy: false  # task=score: also add proxy_scores, from a proxy that needs no training
  sheet: null   # task=score: take gold from this sheet, which a run with gold.budget and no gold wrote for people

audit:
  proxy: null        # task=audit: the column that was trained on, or weights: 'audit.proxy={a:1,b:0.2}'; null: the total
  gold: null         # the column with gold's scores; null: the `gold` scorer reads the answers, or else a column `gold`
  kl: null           # a column with each answer's KL from the initial policy, in nats per answer and not per token
  window: null       # how many training steps make one point; null: enough for at most 16 points
  checkpoints: null  # the folder with the run's checkpoints, to name the best; null: look beside the logs

probe:
  answers: auto  # task=probe: change the `policy`'s answers or the `data`'s; auto: the data's, if they aren't references

prune:
  days: null      # task=store: list the stages that have not been used for this many days
  confirm: false  # remove the stages that prune.days lists

preview:
  limit: 3  # task=preview: how many records to show

tokenize:
  format: npy          # task=tokenize: npy, or hdf5, which needs the `hdf5` extra
  dtype: int32         # the array's type: uint16, int16, uint32, int32 or int64
  inverse_mask: false  # write 0 where a token counts for the loss, and 1 elsewhere

report:
  runs: []           # task=report: a run folder, a folder with runs anywhere below it, or a list: '[A,B]'
  at_kl: null        # compare the variants' gold at these KLs, as in '[2,10]'; null: at a few that they share
  early_share: 0.25  # the `forecast` in fits.json uses this share of a curve's first points, and at least three
  examples: 5        # how many example answers of each kind to show for a run
  label: null        # set on a run: the name of its variant in reports; null: the settings that tell it from the others
  baseline: null     # the name or label of the variant that the others are compared with; null: the first

dashboard:
  name: overopt  # task=dashboard: title of the saved W&B workspace
  by: null       # group runs by this setting, such as method.kl_coef; null: by all swept settings except the seed
  group: null    # show only the sweep whose folder has this name; null: show the whole project

wandb:
  mode: auto        # online, offline, disabled, or auto, which is online if you are logged in and otherwise offline
  project: overopt  # W&B project
  entity: null      # W&B team; null: your default
  name: null        # run name; null: the overrides that you typed. In a sweep, the swept overrides follow this name
