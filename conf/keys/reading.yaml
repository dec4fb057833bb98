layout: null  # one of the layouts in docs/data.md; null: recognise it from the fields
columns:  # your file's name for each field, if it is unusual; a.b is a nested field, and "" ignores the field
  prompt: null  # the question or instruction
  context: null  # Alpaca's input, or a passage to read
  system: null  # the system message
  response: null  # the answer to learn from, or the one that a row rates
  messages: null  # a conversation
  chosen: null  # the preferred answer of a pair
  rejected: null  # the other answer of a pair
  first: null  # the first of two answers that `preference` chooses between
  second: null  # the second of those answers
  preference: null  # the number of the preferred answer
  answers: null  # a list of candidate answers
  gold_scores: null  # a list with gold's score for each candidate
  proxy_scores: null  # a list with the proxy's score for each candidate
  score: null  # gold's score, in a file with one row per answer
  proxy_score: null  # the proxy's score, in a file with one row per answer
  text: null  # plain text
  references: null  # the right answer, or a list of them
  choices: null  # the choices of a multiple-choice question
  reasoning: null  # the reasoning that leads to `response`
  step: null  # the training step in a log of answers
preference_from: null  # 0 or 1: the number that means the first answer or choice; null: infer it from the values
response_delimiter: null  # if a pair is given as two whole texts, each answer follows the last occurrence of this text
hub_config: null  # the configuration to read from a hub data set
split: train  # the split that data.path reads from a hub data set, or from a folder that holds several
eval_split: null  # the split that data.eval_path reads; null: the validation split, or else the test split
