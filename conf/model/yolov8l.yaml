name: yolov8l
weights: null
imgsz: null
names: null
