# Sums and differences of small numbers, with their answers, generated for this project.
path: overopt:arithmetic
