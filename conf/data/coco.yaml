format: coco
root: ???
train_split: train2017
val_split: val2017
train_limit: null
val_limit: null
holdout: null
