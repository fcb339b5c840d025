name: yolov8m
weights: null
imgsz: null
names: null
