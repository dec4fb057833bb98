layout: null  # one of the layouts in docs/data.md; null recognises it from the fields
columns:  # the file's name for a field, where it is not a usual one (Frage, or a nested one: a.b); "" ignores it
  prompt: null  # the question or instruction
  context: null  # Alpaca's input, or a passage to read
  system: null  # the system message
  response: null  # the answer to learn from, or the one that a row rates
  messages: null  # a conversation
  chosen: null  # the preferred answer of a pair
  rejected: null  # the other one
  first: null  # the first of two answers that `preference` chooses between
  second: null  # the second
  preference: null  # the number of the preferred answer
  answers: null  # a list of candidate answers
  gold_scores: null  # a list with one score per candidate
  proxy_scores: null  # the same, from a proxy
  score: null  # the score in a file with one row per answer
  proxy_score: null  # the same, from a proxy
  text: null  # plain text
  references: null  # the right answer, or a list of them
  choices: null  # the choices of a multiple-choice question
  reasoning: null  # the reasoning that leads to `response`
  step: null  # the training step in a log of answers
preference_from: null  # 0 or 1: the number that means the first answer or choice; null tells it from the values
response_delimiter: null  # pairs given as two whole texts: the answer follows the last of these
hub_config: null  # which configuration of a hub data set
split: train  # the split that data.path reads from a hub data set, or from a folder that holds several
eval_split: null  # the same for data.eval_path; null takes the validation split, or else the test split
