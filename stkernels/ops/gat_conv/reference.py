import torch
from torch import Tensor

from ..gat_aggregate.attending import Attending
from ..gat_aggregate.reference import gat_aggregate


def gat_conv(
    x: Tensor,
    weight: Tensor,
    receiver_vectors: Tensor,
    sender_vectors: Tensor,
    bias: Tensor,
    attending: Attending,
) -> Tensor:
    values = torch.einsum("bnf,hcf->bnhc", x, weight)
    receivers, senders = (values * receiver_vectors).sum(-1), (values * sender_vectors).sum(-1)
    return gat_aggregate(values, receivers, senders, *attending) + bias
