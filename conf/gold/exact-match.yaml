# 1 for an answer that is one of its record's reference answers, else 0.
#   overopt gold=exact-match data.path=QUESTIONS_WITH_ANSWERS
_target_: overopt.rewards.exact_match
