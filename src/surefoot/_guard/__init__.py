"""The guard: checks on torch's own operators, and the reports of what they find.

`surefoot run` imports this package before the user's script starts, so it must not import torch.
"""
