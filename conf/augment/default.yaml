hsv_h: 0
hsv_s: 0
hsv_v: 0
scale: 0
translate: 0
affine_mosaic_only: false
fliplr: 0.5
flipud: 0
