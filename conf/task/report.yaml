# @package _global_
# Turn the finished runs under report.runs into findings, one page, tables and figures.
task: report
