# An answer scores 1 if its result is equivalent to a reference of its prompt, and otherwise 0. It needs the `math` extra.
#   overopt gold=math data.path=PROBLEMS_WITH_ANSWERS
_target_: overopt.math_reward.equivalent
