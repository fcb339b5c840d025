name: yolov8x
weights: null
imgsz: null
names: null
