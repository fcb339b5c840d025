format: folder
path: ???
train_limit: null
val_limit: null
holdout: null
