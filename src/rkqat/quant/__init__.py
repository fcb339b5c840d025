"""The INT8 arithmetic of the NPU on a traced network. Knows no YOLO, Lightning or Hydra."""
