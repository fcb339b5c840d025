name: demo
weights: null
imgsz: null
names: null
