# An answer scores 1 if its final answer matches a reference of its prompt, and otherwise 0. docs/data.md has the rules.
#   overopt proxy=exact-match data.path=QUESTIONS_WITH_ANSWERS
_target_: overopt.rewards.exact_match
