# @package _global_
# No change: the arm that the others are compared with.
