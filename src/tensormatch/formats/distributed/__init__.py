"""The readers of the distributed checkpoints that ``torch.distributed.checkpoint`` writes."""
