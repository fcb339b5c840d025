name: yolov8n
weights: null
imgsz: null
names: null
