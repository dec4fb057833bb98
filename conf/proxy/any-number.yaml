# An answer scores 1 if the right number appears anywhere in it.
_target_: overopt.arithmetic.lenient
