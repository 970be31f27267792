"""The exceptions that select a layer's own code in place of the fused op."""


class VerificationError(Exception):
    """The layer is not patched. The message is the reason in the report."""


class UnsupportedCall(Exception):
    """This call of a patched layer must run the layer's own code."""
