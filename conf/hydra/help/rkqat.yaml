app_name: rkqat
header: Trains YOLOv8 with fake quantization, converts it for a Rockchip NPU and scores the result.
footer: Every key is explained in docs/configuration.md. --hydra-help lists Hydra's own flags.
template: |
  ${hydra.help.header}

    python train.py                                 the demo: drawn scenes, a narrow model
    python train.py model=yolov8n data=coco data.root=DIR
    python train.py model=custom model.weights=best.pt data=yolo data.path=data.yaml
    python train.py -m qat.freeze_bn_at=0.8,0.9     a sweep
    python train.py experiment=overview             a shipped sweep
    python train.py train.resume=RUN                go on with a run

  Choose with GROUP=OPTION:

  $APP_CONFIG_GROUPS
  Change with KEY=VALUE:

  $CONFIG
  ${hydra.help.footer}
