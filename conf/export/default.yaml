route: qdq
outputs: six
