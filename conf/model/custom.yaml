name: custom
weights: null
imgsz: null
names: null
