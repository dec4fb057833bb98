run:
  dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
sweep:
  dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  subdir: ${hydra.job.num}
job:
  name: overopt
  chdir: false
job_logging:
  formatters:
    plain:
      format: "%(message)s"
  handlers:
    console:
      formatter: plain
    file:
      encoding: utf-8
  root:
    level: WARNING
  loggers:
    overopt:
      level: INFO
help:
  app_name: overopt
  template: |
    overopt optimizes a language model against a learned proxy reward, and draws proxy and gold reward against KL.

      overopt                               the default curve, a few minutes on two cores
      overopt experiment=smoke              the whole pipeline in about a minute
      overopt data.path=prompts.jsonl method=bon
      overopt -m seed=0,1,2                 a sweep
      overopt dry_run=true                  what would be built, and what reused

    Groups (choose with GROUP=ENTRY):

    $APP_CONFIG_GROUPS
    Settings (change with KEY=VALUE; each is explained where it is set, under conf/):

    $CONFIG
    Hydra's own flags: overopt --hydra-help
