from jitcore.optimizer.snapshot import count_operators as count_operators
