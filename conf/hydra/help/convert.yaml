app_name: rkqat convert
header: Converts a YOLOv8 .pt or .onnx to INT8 for a Rockchip NPU, without training, and scores the result.
footer: docs/convert.md is the guide, and docs/configuration.md explains every key.
template: |
  ${hydra.help.header}

    rkqat convert model.weights=best.onnx calibration.source=folder calibration.path=photos
    rkqat convert model.weights=best.pt data=yolo data.path=data.yaml      with mAP

  Often changed:

    rknn.target=rk3576          the chip (default rk3588)
    model.imgsz=[384,640]       the input's height and width
    export.outputs=nine         for Rockchip's model zoo; one for Frigate (default six)
    model.names=labels.txt      for an .onnx that does not name its classes
    hydra.run.dir=FOLDER        where the run lands (default outputs/DATE)

  ${hydra.help.footer}
