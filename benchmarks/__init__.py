import conftest  # noqa: F401 (it finds stkernels.models in a checkout that is not installed)
