source: train
path: null
images: 100
method: sensitivity
rounding: compensated
