"""`stkernels app`: a web UI over `Forecaster`. Needs `stkernels[app]`."""
