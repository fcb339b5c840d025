version: 1
disable_existing_loggers: false
formatters:
  plain:
    format: "%(message)s"
  dated:
    format: "%(asctime)s %(levelname)s %(message)s"
handlers:
  console:
    class: logging.StreamHandler
    formatter: plain
    level: INFO
    stream: ext://sys.stderr
  file:
    class: logging.FileHandler
    formatter: dated
    encoding: utf-8
    filename: ${hydra.runtime.output_dir}/train.log
root:
  level: WARNING
  handlers: [console, file]
loggers:
  rkqat:
    level: DEBUG
