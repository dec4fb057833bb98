# No gold. The run shows what can be seen without one, and gives no verdict.
kind: none
