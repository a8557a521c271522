"""What training and prediction have in common across tasks: defaults, set-up, tiling, outputs."""
