# @package _global_
control: mmse
