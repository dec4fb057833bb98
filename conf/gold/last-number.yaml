# An answer scores 1 if its last number is the right one.
_target_: overopt.arithmetic.strict
