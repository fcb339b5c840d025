name: yolov8s
weights: null
imgsz: null
names: null
