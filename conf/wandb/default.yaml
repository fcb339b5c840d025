mode: auto
project: rkqat
entity: null
group: null
images: 0
artifact: true
