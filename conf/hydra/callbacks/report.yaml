# After a sweep, write its report into report/ in the sweep's folder.
#   overopt -m hydra/callbacks=report seed=0,1,2 method.kl_coef=0,0.05
report:
  _target_: overopt.cli.ReportAfterSweep
