target: rk3588
version: 2.3.2
algorithm: normal
optimization_level: 3
python: null
timeout_s: 3600
