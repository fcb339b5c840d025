# @package _global_
control: calibration
