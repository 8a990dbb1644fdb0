"""Cases of `Scan.pullback` that first transform the Scan into a differentiable one."""
