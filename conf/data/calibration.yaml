format: calibration
train_limit: null
val_limit: null
holdout: null
