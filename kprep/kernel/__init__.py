"""The encoding kernel: functions from columns to columns.

Each rule is written once, against the few operations of `ops`. TensorFlow runs them in graphs
and under XLA. NumPy runs them on known values, where TensorFlow's dispatch would cost more
than the work, and where a forked worker cannot use its thread pool.
"""
