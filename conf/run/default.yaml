stop_after: null
device: auto
devices: 1
workers: null
compile: auto
