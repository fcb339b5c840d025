name: null
weights: null
imgsz: null
