"""Jacobi's method, as both devices use it on 3 x 3 covariances.

Each step zeroes the entry between the first two axes, then renames the axes in a cycle.
"""

STEPS = 18  # Six sweeps. Convergence is quadratic, and four reach float64's precision.
