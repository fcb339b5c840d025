"""What is copied to a board. It needs Python 3.8, numpy and OpenCV, and nothing else of rkqat."""
