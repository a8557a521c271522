"""The fine-tuning tasks, each with its network, losses, metrics, targets and output."""
