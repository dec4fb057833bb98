defaults:
  - model@model
  - tokenizer@tokenizer
  - template@template
  - _self_

kind: null        # judge or server, as their entries set it; null: a reward model, or the function in _target_
_target_: null    # a Python function, as MODULE.FUNCTION or FILE.py:FUNCTION, that gives the scores instead of a model
arguments: {}     # further keyword arguments for that function, or further fields of each request to `url`
convention: null  # how to call it: overopt, trl, trl-chat, verl or openrlhf; null: as its signature shows
reasoning: null  # `show` an answer's reasoning to the scorer or `hide` it; null: as the model was trained, or else show
model:
  path: null  # a hub id or a folder

# For functions, judges and servers.
on_missing: stop        # where a score is None, NaN or can't be had: stop, or skip the answer and count it
keep_scores: true       # keep each result in the store, and make equal calls once; false if it is random or has state
answers_per_call: null  # null: 256 for a function of lists, 32 for a local judge, and otherwise 1
concurrency: null       # calls at one time; null: 16 for requests and for async functions of one answer, otherwise 1
timeout: null           # seconds for a request or an async call; null: 180 for a request, and no limit for a function

url: null           # the address of a judge's OpenAI-compatible endpoint, or of a reward server
served_model: null  # the judge's name at that address; for a reward server, any name that tells its models apart
api_key: null       # sent to that address alone; refer to the environment: 'gold.api_key=${oc.env:NAME}'
retries: 5          # further tries of a request that failed

rubric: helpfulness  # a text, a file, or one of helpfulness, correctness, instructions, honesty and harmlessness
mode: score          # score: the judge grades each answer; pairwise: it compares it with one of the initial policy
scale: null          # the lowest and the highest grade, as in 'gold.scale=[1,10]'; null: the rubric's, or else 1 to 5
explain: false       # have the judge give its reasons before its score
max_tokens: null     # the most tokens in the judge's reply; null: 16, or 1,024 with `explain`

# Where a causal model's score is read. `last` uses the model's own forward pass, which skips a final pad token.
# `last_attended` reads the very last token, as OpenRLHF does. `mean` averages the states of all tokens.
pooling: null  # last, last_attended or mean; null: as the model was trained, or mean for a new head
label: null    # if a classifier has several labels, the name or number of the one whose logit is the score
versus: null   # subtract this label's logit from the score, which gives the margin between the two labels

backbone:              # the base model of a PEFT adapter, or the original LLaMA-7B for AlpacaFarm's reward models
  path: null           # a hub id or a folder; null: the one that the checkpoint names
  revision: null       # branch, tag or commit on the hub; null: main
  allow_pickle: false  # allow pickled (.bin) weights to load if it has no safetensors
