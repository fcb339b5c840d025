# @package _global_
control: kl_divergence
