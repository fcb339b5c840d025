"""One decode, NMS and scorer for every stage."""
