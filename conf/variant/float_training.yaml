# @package _global_
control: float_training
