# 1 for an answer whose final answer is one of its record's references, else 0. docs/data.md has the rules.
#   overopt gold=exact-match data.path=QUESTIONS_WITH_ANSWERS
_target_: overopt.rewards.exact_match
